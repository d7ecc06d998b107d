"""A key-value store for a team whose ranks are threads."""

import threading


class DictStore:
    def __init__(self):
        self.values, self._lock = {}, threading.Lock()

    def has(self, keys):
        return all(key in self.values for key in keys)

    def get(self, keys):
        return [self.values[key] for key in keys]

    def set(self, key, value):
        self.values[key] = value

    def create(self, key, value):
        return self.values.setdefault(key, value)

    def add(self, key, amount):
        with self._lock:
            self.values[key] = self.values.get(key, 0) + amount
            return self.values[key]

    def delete(self, key):
        self.values.pop(key, None)
