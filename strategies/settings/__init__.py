"""Every setting, declared once with its type, range, default and help."""
