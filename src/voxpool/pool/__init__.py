"""Starting, watching and routing to worker processes, from an asyncio loop and without torch."""
