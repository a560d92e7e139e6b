"""The shortcut audit: what becomes of a model's answers when one input is another example's."""
