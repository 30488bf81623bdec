"""What both worker services share: lifecycle, jobs and reports."""
