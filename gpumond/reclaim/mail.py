"""Mails a job's owner. Alertmanager would not say whether a warning was sent or silenced."""

import re
import smtplib
import ssl
from email.message import EmailMessage
from email.utils import formatdate, make_msgid

from gpumond.model.errors import UserError
from gpumond.reclaim.policy import Mail
from gpumond.reclaim.records import Letter

TIMEOUT_SECONDS = 20.0


def send(mail: Mail | None, letter: Letter) -> None:
    """Raises UserError unless the server has accepted it."""
    if not mail:
        raise UserError("the policy has no [mail]")
    if not re.fullmatch(r"[\w.-]+", letter.user, re.ASCII) or letter.user.isdecimal():
        raise UserError(f"the user name {letter.user!r} makes no mail address")
    message = EmailMessage()
    message["From"], message["To"] = mail.sender, f"{letter.user}@{mail.domain}"
    message["Subject"], message["Auto-Submitted"] = letter.subject, "auto-generated"
    message["Date"], message["Message-ID"] = formatdate(), make_msgid(domain=mail.domain)
    message.set_content(letter.text)
    try:
        with smtplib.SMTP(mail.host, mail.port, mail.domain, TIMEOUT_SECONDS) as server:
            if mail.starttls:
                server.starttls(context=ssl.create_default_context())
            server.send_message(message)
    except (OSError, UnicodeError) as error:  # SMTPException is an OSError
        raise UserError(f"{mail.host}:{mail.port} did not take the mail: {error}") from None
