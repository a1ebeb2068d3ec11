class TwoTurns:
    """Writes its own prompt, and answers the first turn."""

    def __init__(self, row):
        self.turns = 0

    def reset(self, seed):
        return [{"role": "user", "content": f"Say {seed % 100}."}]

    def step(self, reply):
        self.turns += 1
        return [{"role": "user", "content": "Again."}], sum(map(ord, reply)) % 7 / 4, self.turns == 2
