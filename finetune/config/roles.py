"""The names under which a message's role and content are read without being configured."""

MESSAGE_KEYS = {"role": ("role", "from", "speaker"), "content": ("content", "value", "text")}
CALL_ROLE = "call"  # an assistant's message that holds only a tool call
ROLE_ALIASES = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "bing", "bard", "model", "bot", "ai"),
    "tool": ("tool", "function", "observation", "function_response", "tool_response", "ipython"),
    CALL_ROLE: ("function_call", "tool_call"),
}
