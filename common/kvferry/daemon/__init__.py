"""What the leader and the worker share as processes. Programs that call kvferry need none of it."""
