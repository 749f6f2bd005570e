"""The document model of reports: blocks, tables and figures."""
