"""What runs did, as a page. No torch."""
