"""The ClientApp. Flower starts a new process for each message, so PyTorch is imported only when a message needs it."""

import logging

from flwr.app import Context, Error, Message
from flwr.clientapp import ClientApp
from flwr.common.constant import ErrorCode

from edgediag.federation.flower import envelope
from edgediag.federation.flower.envelope import RefusalError

app = ClientApp()


def _build_reply_payload(message: Message, context: Context) -> bytes:
    if message.metadata.message_type == envelope.NAME:
        if not (name := str(context.node_config.get("name", "")).strip()):
            raise RefusalError('Its node config has no name. Add one, as in name="north".')
        return name.encode()
    from edgediag.federation.flower import site

    return site.handle_request(message.metadata.message_type, envelope.unwrap_payload(message), context.node_config)


def handle_message(message: Message, context: Context) -> Message:
    """Return the reply to `message`. An error reply has details only if the error is a `RefusalError`."""
    try:
        return Message(envelope.wrap_payload(_build_reply_payload(message, context)), reply_to=message)
    except Exception as error:  # Flower would send its text, which may quote a path or a recording
        logging.getLogger(__name__).exception("This site gives no answer to %s.", message.metadata.message_type)
        reason = str(error) if isinstance(error, RefusalError) else "It failed. Its own log says why."
        return Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, reason), reply_to=message)


for _message_type in (envelope.NAME, envelope.RESOURCES, envelope.KNOWLEDGE, envelope.UPDATE):
    _category, _action = _message_type.split(".")
    getattr(app, _category)(_action)(handle_message)
