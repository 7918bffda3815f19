"""A GDN layer's decode step, made of four ops."""
