"""Making tables smaller to save and to serve. Files are left to other libraries."""
