"""What one request can cost another."""
