"""The Flower message types, and the wrapping of a message's payload, which is one byte string."""

from flwr.app import Array, ArrayRecord, Message, RecordDict

from edgediag.spec.errors import InputError

NAME, RESOURCES, KNOWLEDGE, UPDATE = "query.name", "query.resources", "train.knowledge", "train.update"
_KEY = "edgediag"


class RefusalError(InputError):
    """A site's reason for not answering. Its message holds nothing private, and is sent to the server."""


def wrap_payload(data: bytes) -> RecordDict:
    """Return `data` as the content of a message. It is stored as an array, which Flower sends in chunks of 5 MiB."""
    return RecordDict({_KEY: ArrayRecord({_KEY: Array("uint8", (len(data),), "bytes", data)})})


def unwrap_payload(message: Message) -> bytes:
    """Return the bytes that `wrap_payload` stored in `message`, or raise InputError if there are none."""
    record = message.content.array_records.get(_KEY)
    if record is None or _KEY not in record:
        raise InputError("Its message has no edgediag payload.")
    return record[_KEY].data
