from ..program import Unsupported


class NativeProgram:
    def __init__(self, step):
        pass

    def run(self, windows):
        raise Unsupported("anything yet")
