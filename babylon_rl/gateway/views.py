"""Showing a call to a version through its prompt view."""

from babylon_rl.game.chat import Prompt
from babylon_rl.game.views import PromptView
from babylon_rl.gateway.messages import ChatRequest, Json


def through_view(view: PromptView, chat: ChatRequest, body: Json) -> tuple[ChatRequest, Json]:
    """Return the call with its last user message as the view shows it. The original is kept."""
    prompt = Prompt(chat.last_text("system"), chat.last_text("user"))
    shown = view.apply(prompt)
    if shown == prompt:
        return chat, body
    last = max(number for number, message in enumerate(chat.messages) if message.role == "user")
    messages = list(body["messages"])
    messages[last] = messages[last] | {"content": shown.user}
    changed = body | {"messages": messages}
    return ChatRequest.model_validate(changed), changed
