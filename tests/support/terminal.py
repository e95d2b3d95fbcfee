"""A pty with a terminal emulator that answers queries as a real one does."""

import pexpect
import pyte

from .machine_cache import lend_system_copies


class Terminal:
    def __init__(self, line):
        lend_system_copies()
        self.child = pexpect.spawn("/bin/bash", ["-c", line], dimensions=(100, 90), timeout=60)
        self.screen, self.raw = pyte.Screen(90, 100), b""
        self.screen.write_process_input = self.child.send
        self._stream = pyte.ByteStream(self.screen)
        self.child.logfile_read = self

    def write(self, data):
        self.raw += data
        self._stream.feed(data)

    def flush(self):
        pass

    def wait_for(self, text):
        self.child.expect_exact(text)

    def until(self, condition):
        """It reads the terminal meanwhile."""
        for _ in range(600):
            if condition():
                return
            self.child.expect([pexpect.TIMEOUT], timeout=0.1)
        raise AssertionError("\n".join(self.rows))

    def send_line(self, text):
        """To a program that draws its own input line, and takes a burst of keys for a paste."""
        self.child.send(text)
        self.until(lambda: any(text in row for row in self.rows))
        self.child.send("\r")

    def end(self):
        self.child.expect(pexpect.EOF)
        self.child.close()
        return self.child.exitstatus

    @property
    def rows(self):
        return [row.rstrip() for row in self.screen.display if row.strip()]

    def cell(self, text):
        row = next(n for n, row in enumerate(self.screen.display) if text in row)
        return self.screen.buffer[row][self.screen.display[row].index(text)]
