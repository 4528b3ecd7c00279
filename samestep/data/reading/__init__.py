"""The one reader of users' files and Hub data sets."""

from samestep.data.reading.finding import content_hash, find_files, remembered_hash
from samestep.data.reading.formats import read_documents, read_records
from samestep.data.reading.hub import hub_documents, hub_identity, hub_records
from samestep.data.reading.record import MalformedRecord, Record, field_name

__all__ = [
    "MalformedRecord",
    "Record",
    "content_hash",
    "field_name",
    "find_files",
    "hub_documents",
    "hub_identity",
    "hub_records",
    "read_documents",
    "read_records",
    "remembered_hash",
]
