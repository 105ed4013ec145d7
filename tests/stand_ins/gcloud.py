"""Stands in for gcloud, with a folder for each host of one TPU. It connects to nothing.

The variable CLOUD names a folder with cloud.json, which the tests write and this updates. Its
commands, flags, output and refusals are those of the Google Cloud CLI 528's `compute tpus tpu-vm`.
"""

import json
import os
import pathlib
import shutil
import subprocess
import sys

CLOUD = pathlib.Path(os.environ["CLOUD"])
EVERY_COMMANDS = "project format quiet"
_LISTS = "zone filter limit page-size sort-by uri"
_CONNECTS = (
    "zone worker dry-run force-key-file-overwrite internal-ip plain ssh-key-file "
    "strict-host-key-checking ssh-key-expiration ssh-key-expire-after"
)
# For each command: how many more words it takes, and its flags.
COMMANDS = {
    "config list": (0, "all filter limit sort-by"),
    "list": (0, _LISTS),
    "accelerator-types list": (0, _LISTS),
    "versions list": (0, _LISTS),
    "delete": (1, "zone async"),
    "ssh": (1, f"{_CONNECTS} ssh-flag command output-directory"),
    "scp": (2, f"{_CONNECTS} compress recurse scp-flag"),
    "create": (
        1,
        "zone version async boot-disk data-disk description internal-ips labels metadata network "
        "preemptible reserved scopes service-account spot accelerator-type topology type",
    ),
}


def parse(argv):
    words = [word for word in argv if not word.startswith("-")]
    flags = dict(word[2:].partition("=")[::2] for word in argv if word.startswith("-"))
    if words[:3] == ["compute", "tpus", "tpu-vm"] and "zone" in flags:
        words = words[3:]
    elif words[0] != "config":
        sys.exit("ERROR: (gcloud) Invalid choice, or no zone")
    for command, (more, known) in COMMANDS.items():
        if words[: len(words) - more] == command.split():
            if unknown := flags.keys() - f"{known} {EVERY_COMMANDS}".split():
                print(f"ERROR: (gcloud) unrecognized arguments: {unknown}", file=sys.stderr)
                sys.exit(2)
            return command, words[len(words) - more :], flags
    sys.exit(f"ERROR: (gcloud) Invalid choice: {words}")


def answer(content, flags):
    assert flags["format"] == "json"
    print(json.dumps(content))


def on_hosts(script, homes):
    def start(home):
        variables = {"HOME": str(home), "HOSTNAME": home.name}
        return subprocess.Popen(["bash", "-c", script], cwd=home, env=os.environ | variables)

    for worker in range(len(homes)):
        print(f"SSH: Attempting to connect to worker {worker}...", file=sys.stderr, flush=True)
    return next(filter(None, [host.wait() for host in list(map(start, homes))]), 0)


def main(cloud):
    command, words, flags = parse(sys.argv[1:])
    if command == "config list":
        return answer({"core": cloud["core"]}, flags)
    tpus = cloud["tpus"]
    if command == "list":
        place = f"projects/{flags['project']}/locations/{flags['zone']}/nodes"
        answer([{"name": f"{place}/{name}", **tpu} for name, tpu in tpus.items()], flags)
        for tpu in tpus.values():
            tpu["state"] = (tpu.get("then") or [tpu["state"]]).pop(0)
        return save(cloud)
    if command == "accelerator-types list":
        return answer([{"type": kind} for kind in ("v4-8", "v4-16")], flags)
    if command == "versions list":
        return answer([{"version": "tpu-ubuntu2204-base"}], flags)

    name = words[-1].partition(":")[0].rpartition("@")[2]
    if command == "create":
        if name in tpus:
            sys.exit("ERROR: (gcloud.compute.tpus.tpu-vm.create) ALREADY_EXISTS")
        if not (cloud["room"] or [True]).pop(0):
            save(cloud)
            sys.exit("ERROR: (gcloud.compute.tpus.tpu-vm.create) There is no more capacity")
        tpus[name] = {
            "state": "READY",
            "acceleratorType": flags["accelerator-type"],
            "networkEndpoints": [{}] * (int(flags["accelerator-type"][3:]) // 8),
            "schedulingConfig": {"spot": True} if "spot" in flags else {},
        }
        return save(cloud)
    if name not in tpus:
        sys.exit("ERROR: (gcloud) NOT_FOUND")
    homes = [CLOUD / f"{name}-w-{n}" for n in range(len(tpus[name]["networkEndpoints"]))]
    if command == "delete":
        assert "quiet" in flags, "It would wait for a yes."
        del tpus[name]
        for home in homes:
            shutil.rmtree(home, ignore_errors=True)
        return save(cloud)

    if tpus[name]["state"] != "READY":
        sys.exit(f'ERROR: (gcloud) This TPU has terminal state "{tpus[name]["state"]}"')
    homes = homes if flags.get("worker") == "all" else [homes[int(flags.get("worker", 0))]]
    if len(homes) > 1 and subprocess.run(["ssh-add", "-l"], capture_output=True).returncode:
        sys.exit("ERROR: (gcloud) SSH Key is not present in the agent.")
    for home in homes:
        home.mkdir(exist_ok=True)
        if command == "scp":
            shutil.copy(words[0], home / words[1].partition(":")[2])
    if command == "scp":
        return None
    if cloud["mishaps"] and f".py {cloud['mishaps'][0][0]}" in flags["command"]:
        _, *states = cloud["mishaps"].pop(0)  # During this verb, the TPU goes through these states.
        status = on_hosts(flags["command"], homes) if states[0] == "READY" else 255
        tpus[name] |= {"state": states[0], "then": states[1:]}
        if states[0] is None:
            del tpus[name]
        save(cloud)
        sys.exit(status)
    if cloud["drops"]:  # gcloud runs a command again when its connection drops.
        on_hosts(flags["command"], homes)
    sys.exit(on_hosts(flags["command"], homes))


def save(cloud):
    (CLOUD / "cloud.json").write_text(json.dumps(cloud))


if __name__ == "__main__":
    with open(CLOUD / "calls", "a") as calls:
        print(json.dumps(sys.argv[1:]), file=calls)
    main(json.loads((CLOUD / "cloud.json").read_text()))
