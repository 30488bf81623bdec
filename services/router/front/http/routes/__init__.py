"""The routes of the HTTP front. `table.py` lists them, and says how to add one."""
