"""Audit a system prompt on a log of chats: how often each rule is kept, and why it is not."""

from instrlens.auditing.audit import audit
from instrlens.auditing.diagnose import diagnose
from instrlens.auditing.diagnosis import Diagnosis
from instrlens.auditing.gate import cases_of, junit_xml
from instrlens.auditing.result import Audit
