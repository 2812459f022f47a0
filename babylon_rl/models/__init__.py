"""Loading models, rendering chats for them and generating their replies."""
