"""Showing a call to a version through its prompt view."""

from babylon_rl.game.chat import Prompt
from babylon_rl.game.views import PromptView
from babylon_rl.gateway.messages import Chat, Json


def through_view(view: PromptView, chat: Chat, body: Json) -> tuple[Chat, Json]:
    """Return the call with its last user message as the view shows it. The original is kept."""
    prompt = Prompt(chat.said_by("system"), chat.said_by("user"))
    if (shown := view.apply(prompt)) == prompt:
        return chat, body
    last = max(number for number, message in enumerate(chat.messages) if message.role == "user")
    messages = list(body["messages"])
    messages[last] = messages[last] | {"content": shown.user}
    changed = body | {"messages": messages}
    return Chat.model_validate(changed), changed
