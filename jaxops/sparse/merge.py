"""The reference's two ways to find repeated ids, at the path where they were released."""

from jaxops.rows.group import first_by_hashing, first_by_sorting

__all__ = ["first_by_hashing", "first_by_sorting"]
