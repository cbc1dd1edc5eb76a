"""A mail server on loopback that keeps what it is sent."""

import contextlib
import email.policy
import socketserver
import threading


@contextlib.contextmanager
def mail_server(mails):
    """Yields the address. Each mail is added as its recipients and its message."""

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            recipients = []
            self.wfile.write(b"220 ready\r\n")
            for line in self.rfile:
                if line.upper().startswith(b"RCPT"):
                    recipients.append(line.decode().partition("<")[2].partition(">")[0])
                elif line.upper().startswith(b"DATA"):
                    self.wfile.write(b"354 go on\r\n")
                    text = b"".join(iter(lambda: next(self.rfile), b".\r\n"))
                    message = email.message_from_bytes(text, policy=email.policy.default)
                    mails.append((recipients, message))
                self.wfile.write(b"221 bye\r\n" if line[:4].upper() == b"QUIT" else b"250 ok\r\n")

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{server.server_address[1]}"
        server.shutdown()
