"""Readers of Sapwood's runs and of other frameworks' logs. docs/doctor.md lists the formats.

`loader.open_log` turns any of them into the records of `records`. A log is often cut short or damaged, so a
reader skips what it cannot read and leaves a note.
"""
