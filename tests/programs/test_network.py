"""Debian's nginx on port 80 as an ordinary user, and Debian's ping."""

import pytest

from tests.isolators.network.conftest import host_site, world  # noqa: F401
from tests.isolators.network.traffic import dial
from tests.isolators.network.world import FAR
from tests.support.images import file, layer

CONFIG = """
daemon off;
pid /tmp/nginx.pid;
error_log stderr notice;
events {}
http {
    access_log off;
    client_body_temp_path /tmp/body;
    fastcgi_temp_path /tmp/fastcgi;
    proxy_temp_path /tmp/proxy;
    scgi_temp_path /tmp/scgi;
    uwsgi_temp_path /tmp/uwsgi;
    server { listen 80; root /var/www/html; index index.nginx-debian.html; }
}
"""


@pytest.fixture
def site(request):
    return request.getfixturevalue("host_site")


def test_nginx_serves_port_80_as_an_ordinary_user_at_one_address(debian_image, site):
    image = debian_image(
        "nginx",
        layer(file("etc/nginx/nginx.conf", CONFIG, mode=0o644)),
        User="www-data",
        Cmd=["nginx", "-e", "stderr"],
        ExposedPorts={"80/tcp": {}},
        StopSignal="SIGQUIT",
    )
    id = site.ok("run", "-d", "-P", image).strip()

    def serves():
        site.ok("exec", id, "curl", "-sS", "--retry", "9", "--retry-connrefused", "localhost")
        guest = site.once_running(id)
        with dial(site.host, "127.0.0.1", guest.ports[0]) as client:
            client.sendall(b"GET / HTTP/1.0\r\n\r\n")
            assert b"Welcome to nginx" in client.makefile("rb").read()
        return guest.address

    address = serves()
    assert site.ok("exec", id, "id", "-un") == "www-data\n"
    site.ok("stop", id)
    assert site.status(id)["exit_code"] == 0
    site.ok("start", id)
    assert serves() == address


def test_ping_gets_a_reply_while_raw_sockets_stay_denied(debian_image, site):
    image = debian_image("ping")
    raw = "perl -e 'socket(S, 2, 3, 1) or print $!'"
    script = f"getcap /usr/bin/ping && ping -c 1 -W 5 {FAR} && {raw}"
    for user in ("0", "1000"):
        said = site.ok("run", "--rm", "-u", user, image, "sh", "-c", script)
        assert "cap_net_raw=ep" in said
        assert " 1 received" in said
        assert said.endswith("Operation not permitted")
