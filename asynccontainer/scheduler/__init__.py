"""Who may ask for what, and who goes next."""
