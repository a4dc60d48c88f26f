"""Sapwood's runs and other frameworks' logs, read into one shape. docs/doctor.md lists the formats."""
