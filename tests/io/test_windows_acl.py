"""An atomic write keeps the access control list of the file that it replaces."""

import ctypes
import sys

import pytest

from wincore_nb.io import atomic_write
from wincore_nb.io.permissions import read_windows_acl

pytestmark = [pytest.mark.windows, pytest.mark.skipif(sys.platform != "win32", reason="needs Windows")]


def restrict_to_owner(path):
    """Give `path` a protected ACL that allows only its owner."""
    api, owner, descriptor = ctypes.windll.advapi32, ctypes.create_string_buffer(1024), ctypes.c_void_p()
    assert api.GetFileSecurityW(str(path), 1, owner, len(owner), ctypes.byref(ctypes.c_ulong()))
    text = ctypes.c_wchar_p()
    assert api.ConvertSecurityDescriptorToStringSecurityDescriptorW(owner, 1, 1, ctypes.byref(text), None)
    acl = f"D:P(A;;FA;;;{text.value.removeprefix('O:')})"
    assert api.ConvertStringSecurityDescriptorToSecurityDescriptorW(acl, 1, ctypes.byref(descriptor), None)
    assert api.SetFileSecurityW(str(path), 4, descriptor)


def test_private_file_stays_private_during_and_after_write(directory):
    (target := directory / "a.txt").write_text("old")
    default_acl = read_windows_acl(target)
    restrict_to_owner(target)
    expected_acl, temporary_acls = read_windows_acl(target), []
    assert expected_acl != default_acl
    atomic_write(lambda path: (temporary_acls.append(read_windows_acl(path)), path.write_text("new")), target)
    assert [*temporary_acls, read_windows_acl(target)] == [expected_acl] * 2 and target.read_text() == "new"
