"""Making sure that every message reaches the model, or that its caller is told.

A chat template writes the roles that it knows, and many pass over the others in silence.
"""

from babylon_rl.gateway.messages import ChatMessage, Json, RefusedError

USUAL_ROLES = {"system", "user", "assistant"}
_INSTRUCTIONS = ("system", "developer")


def with_one_system_message(messages: list[ChatMessage], sent: list[Json]) -> list[Json]:
    """Return the messages as `sent`, with every instruction in one leading `system` message.

    That is the only place where every template that takes instructions looks for them.
    """
    instructions = [message for message in messages if message.role in _INSTRUCTIONS]
    if not instructions or (len(instructions) == 1 and messages[0].role == "system"):
        return sent
    if not all(message.is_text for message in instructions):
        raise RefusedError(400, "A system or developer message may hold only text.", "messages")
    system = {"role": "system", "content": "\n\n".join(message.text for message in instructions)}
    return [system, *(message for message in sent if message["role"] not in _INSTRUCTIONS)]


def role_ignored(role: str) -> RefusedError:
    """Return the refusal for a role that the model's chat template leaves out."""
    return RefusedError(
        400,
        f"Messages of the role {role[:50]!r} would not reach this model. Send them as `user`.",
        "messages",
    )
