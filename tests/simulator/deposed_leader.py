"""A leader that has lost an election, and goes on beside its successor for a while.

Its callers have given up on it, so only its commands to workers matter. A real one would have been
stopped by its deadline, and these runs show that the terms alone keep it harmless.
"""

from kvferry import KvferryError
from kvferry_leader.core.effects import Disconnect, SendCommand


class DeposedLeader:
    def __init__(self, core, streams):
        self.core, self._streams = core, streams
        for stream in streams.values():
            stream.to_deposed = True

    def deliver(self, stream, notices, now):
        if notices and notices[0].HasField("hello"):
            stream.session = self.core.on_connect(notices[0].hello, now)
            self._streams[stream.session] = stream
            return
        try:
            self.core.on_message(stream.session, notices, now)
        except KvferryError:
            self.core.on_disconnect(stream.session, "was refused", now)
            stream.closed = True
        self._perform_effects()

    def tick(self, now):
        for session, stream in self._streams.items():
            if stream.closed and not stream.cut:
                self.core.on_disconnect(session, "lost its connection", now)
        self.core.tick(now)
        self._perform_effects()

    def _perform_effects(self):
        for effect in self.core.effects:
            if isinstance(effect, SendCommand):
                for session in effect.workers:
                    self._streams[session].commands.append(effect.command)
            elif isinstance(effect, Disconnect):
                self._streams[effect.worker].closed = True
        self.core.effects.clear()
