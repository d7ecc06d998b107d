"""anyshard with its defaults, which compute and check every checksum."""

import anyshard
from peers.contender import Contender


class Anyshard(Contender):
    def save(self):
        anyshard.save(self.path, self.state, threads=self.threads)

    def load_into(self, targets, way):
        anyshard.open(self.path, threads=self.threads).load_into(targets)
