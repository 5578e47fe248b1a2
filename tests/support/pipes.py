"""Named pipes, which a command reads as it does a shell's `<(...)`."""

import os
import threading


def piped(path, text):
    os.mkfifo(path)
    threading.Thread(target=path.write_text, args=[text], daemon=True).start()
    return path
