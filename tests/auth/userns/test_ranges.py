"""The one reader of /etc/subuid."""

from asynccontainer.auth.userns import ranges


def test_an_id_is_subordinate_while_a_valid_line_grants_it_to_anybody(tmp_path, monkeypatch):
    path = tmp_path / "subuid"
    monkeypatch.setattr(ranges, "SUBORDINATE_UIDS", str(path))
    assert not ranges.is_subordinate(1000)
    path.write_bytes(b"#old:10:5\nbroken:20\n\xff:x:y\n\nalice:1000:2 \r\n")
    assert [uid for uid in (10, 20, 999, 1000, 1001, 1002) if ranges.is_subordinate(uid)] == [
        1000,
        1001,
    ]
    path.write_text("bob:20:1\n")
    assert (ranges.is_subordinate(20), ranges.is_subordinate(1000)) == (True, False)
