"""Apply a chat template, and find the spans that the assistant generates.

selection   chooses the template
template    splits a conversation into examples with the modules below; start here
render      renders messages in the form that the template expects
probes      has the placeholder conversations that reveal a template's behaviour
markers     finds its stop tokens and turn markers
reasoning   finds its thinking block
answers     works out the text that the model must generate for one answer
coverage    refuses a conversation of which the template would drop a part
prompt      encodes a prompt for inference, as training would
"""
