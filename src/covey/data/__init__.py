"""From files to prompts: readers, chat templates and the order of rows."""
