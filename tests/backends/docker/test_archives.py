"""Docker runs what we save, and we load what it saves."""

import subprocess

from tests.images.commit import scenario
from tests.images.commit.scenario import fails, succeeds
from tests.support.dockerd import IMAGE

LISTING = """
cd /srv; find . /home ! -name disk | sort | while read -r path; do
    stat -c '%N %F %a %u:%g %Y' "$path"
    if [ -f "$path" ]; then stat -c %h "$path"; md5sum < "$path"; fi
done | base64
"""


def test_docker_runs_a_committed_image_with_the_same_files(site, dockerd):
    image = scenario.base_image(site.path)
    id = scenario.commit_changes(site.cli, image.reference)
    ours = succeeds(site.cli("run", "--network=none", "--rm", "mine", "sh", "-c", LISTING)).strip()
    archive = succeeds(site.cli("save", "mine", text=False))
    subprocess.run([dockerd.command, "load"], input=archive, check=True)
    assert dockerd("image", "inspect", "--format={{.Id}}", "mine") == id
    assert dockerd("run", "--rm", "--network=none", "mine", "sh", "-c", LISTING) == ours

    succeeds(site.cli("prune", "--all"))
    archive = subprocess.check_output([dockerd.command, "save", "mine", IMAGE])
    dockerd("rmi", "mine")
    assert len(succeeds(site.cli("load", input=archive, text=False)).split()) == 2
    assert (
        succeeds(site.cli("run", "--network=none", "--rm", id, "sh", "-c", LISTING)).strip() == ours
    )


def test_a_commit_of_dockers_container_is_refused_by_name(site, dockerd):
    spec = {"containerizer": "docker", "name": "c", "image": IMAGE, "command": ["true"]}
    succeeds(site.cli("launch", site.spec_file(spec)))
    fails(site.cli("commit", "c", "mine"), "commit is not supported by the docker backend")
