"""Beam searches on tiny models whose generation configs exercise every setting."""
