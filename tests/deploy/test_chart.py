"""What the chart renders, and what a real API server makes of it."""

import base64
import json

import pytest
import yaml

from guard.config import GuardConfig, load_config
from tests.support.deployment import (
    CHART,
    ROOT,
    api_server,
    crd_folder,
    helm,
    only,
    patiently,
    ray_templates,
    rendered,
    run,
    tool,
)

pytestmark = pytest.mark.slow

BUILT_IN = "statefulsets,services,secrets,configmaps,networkpolicies,persistentvolumeclaims"
ALL_KINDS = f"{BUILT_IN},rayjobs,servicemonitors,prometheusrules"
PLACEMENT = {
    "nodeSelector": {"pool": "a100"},
    "tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"}],
}
EVERYTHING = {
    **{part: {"enabled": True} for part in ("tls", "serviceMonitor", "prometheusRule", "dashboards")},
    "job": {
        "enabled": True,
        "source": "print('hello')\n",
        "config": {"checkpoint": {"every": 100}},
        "runtimeEnv": {"env_vars": {"A": "b"}},
        "workers": {"pods": 2, "ranksPerPod": 4, "gpusPerRank": 2, **PLACEMENT},
    },
}
BRING_YOUR_OWN = {
    "auth": {"existingSecret": "tokens"},
    "tls": {"enabled": True, "existingSecret": "certificate"},
    "webhook": {"existingSecret": "slack"},
    "persistence": {"enabled": False},
    "imagePullSecrets": [{"name": "registry"}],
    "podAnnotations": {"team": "ml"},
    "networkPolicy": {"extraClients": [{"namespaceSelector": {}}], "scrapers": []},
    **PLACEMENT,
    "job": {
        "enabled": True,
        "storage": {"url": "s3://bucket/runs"},
        "env": [{"name": "A", "value": "b"}],
        "envFrom": [{"secretRef": {"name": "s3"}}],
        "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}],
        "volumeMounts": [{"name": "data", "mountPath": "/data"}],
        "serviceAccountName": "default",
        "workers": {"gpusPerRank": 0},
    },
}


@pytest.fixture(scope="module")
def bare_cluster(tmp_path_factory):
    with api_server(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    crds = crd_folder()
    with api_server(tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.kubectl("apply", "--server-side", "-f", crds)
        # `kubectl wait` fails at once on a CRD that has no conditions yet.
        established = ("wait", "--for=condition=Established", "crd", "--all")
        patiently(lambda: cluster.kubectl(*established, check=False).returncode == 0)
        yield cluster


def as_pods(objects):
    """No controller runs here to make the pods, and only a pod is held to Pod Security."""
    stateful = only("StatefulSet", objects)["spec"]
    coordinator = stateful["template"]
    for claim in stateful.get("volumeClaimTemplates", ()):
        name = claim["metadata"]["name"]
        coordinator["spec"]["volumes"].append({"name": name, "persistentVolumeClaim": {"claimName": name}})
    ray = [template for each in objects if each["kind"] == "RayJob" for template in ray_templates(each)]
    return [
        {**pod, "apiVersion": "v1", "kind": "Pod", "metadata": pod["metadata"] | {"name": f"pod-{number}"}}
        for number, pod in enumerate([coordinator, *ray])
    ]


def manuals_example(page):
    return yaml.safe_load((ROOT / "docs" / page).read_text().split("```yaml")[1].split("```")[0])


def secrets_in(cluster, namespace):
    found = cluster.objects(namespace, "secrets")
    return {each["metadata"]["name"]: each["data"] for each in found if not each["type"].startswith("helm")}


def test_default_values_install_where_there_are_no_crds(bare_cluster):
    namespace = bare_cluster.restricted_namespace("plain")
    installed = bare_cluster.helm("install", "team", CHART, "-n", namespace)
    assert installed.stderr == ""
    assert "team-guard.plain.svc:7450" in installed.stdout
    bare_cluster.dry_run(namespace, as_pods(rendered({}, namespace=namespace)))
    tokens = secrets_in(bare_cluster, namespace)["team-guard-tokens"].values()
    assert len({base64.b64decode(token) for token in tokens}) == 2
    bare_cluster.helm("uninstall", "team", "-n", namespace)
    assert bare_cluster.objects(namespace, BUILT_IN) == []


def test_upgrades_keep_the_secrets_and_an_uninstall_keeps_only_the_checkpoints(cluster):
    namespace = cluster.restricted_namespace("lifecycle")
    release = ("team", CHART, "-n", namespace)
    cluster.helm("install", *release)
    secrets = secrets_in(cluster, namespace)
    assert cluster.helm("upgrade", *release, values=EVERYTHING).stderr == ""
    assert "team-guard-tls" in secrets and secrets_in(cluster, namespace) == secrets

    cluster.kubectl("delete", "rayjob", "team-guard-job", "-n", namespace)  # as the notes say, to resume
    cluster.helm("upgrade", *release, values=EVERYTHING | {"image": {"tag": "next"}})
    objects = cluster.objects(namespace, ALL_KINDS)
    assert secrets_in(cluster, namespace) == secrets
    assert only("StatefulSet", objects)["spec"]["template"]["spec"]["containers"][0]["image"].endswith(
        ":next"
    )
    assert {"RayJob", "ServiceMonitor", "PrometheusRule"} <= {each["kind"] for each in objects}

    cluster.helm("uninstall", "team", "-n", namespace)
    assert [each["metadata"]["name"] for each in cluster.objects(namespace, ALL_KINDS)] == ["team-guard-runs"]


@pytest.mark.parametrize(
    ("name", "release", "values"),
    [("all", "team", EVERYTHING), ("own", "123", BRING_YOUR_OWN), ("long", "a.b" + "c" * 50, EVERYTHING)],
    ids=["everything", "your own secrets and storage", "a long name"],
)
def test_objects_and_pods_pass_strict_validation_and_pod_security(cluster, name, release, values):
    namespace = cluster.restricted_namespace(name)
    objects = rendered(values, release, namespace)
    assert len(only("RayJob", objects)["metadata"]["name"]) <= 47
    cluster.dry_run(namespace, objects)
    assert cluster.dry_run(namespace, as_pods(objects)).stdout.count("created") == 4


def test_that_validation_would_catch_a_misspelt_field_and_a_lax_pod(cluster):
    namespace = cluster.restricted_namespace("mistakes")
    objects = rendered(EVERYTHING, namespace=namespace)
    job, pod = only("RayJob", objects), as_pods(objects)[-1]
    job["spec"]["entryPoint"] = "true"
    assert "unknown field" in cluster.dry_run(namespace, [job], check=False).stderr
    del pod["spec"]["containers"][0]["securityContext"]
    assert "violates PodSecurity" in cluster.dry_run(namespace, [pod], check=False).stderr


def test_workers_get_their_gpus_and_placement_and_no_operator_token():
    objects = rendered(EVERYTHING)
    _, head, workers = (template["spec"] for template in ray_templates(only("RayJob", objects)))
    assert workers["containers"][0]["resources"]["limits"] == {"memory": "32Gi", "nvidia.com/gpu": 8}
    assert workers["nodeSelector"] == PLACEMENT["nodeSelector"]
    yours, *for_a_lost_node = workers["tolerations"]
    assert [yours] == PLACEMENT["tolerations"]
    assert [each["key"].split("/")[1] for each in for_a_lost_node] == ["not-ready", "unreachable"]
    assert "gpu" not in json.dumps(head)
    assert "operator-token" not in json.dumps(only("RayJob", objects))
    assert "--workers 8" in only("ConfigMap", objects, "-job")["data"]["launch.sh"]


def test_spare_pods_get_no_ranks_and_only_a_worker_pod_ends_for_good(cluster):
    namespace = cluster.restricted_namespace("spares")
    job = {"enabled": True, "workers": {"pods": 2, "sparePods": 1, "ranksPerPod": 4}}
    objects = rendered({"job": job}, namespace=namespace)
    [group] = only("RayJob", objects)["spec"]["rayClusterSpec"]["workerGroupSpecs"]
    assert (group["replicas"], group["minReplicas"], group["maxReplicas"]) == (3, 3, 3)
    assert "--workers 8" in only("ConfigMap", objects, "-job")["data"]["launch.sh"]
    _, _, head, worker = cluster.admitted(namespace, as_pods(objects))
    assert [pod["spec"]["restartPolicy"] for pod in (head, worker)] == ["Always", "Never"]
    assert ["GUARD_POD_IS_REPLACEABLE" in json.dumps(pod) for pod in (head, worker)] == [False, True]


def test_a_lost_nodes_pods_are_evicted_long_before_the_launcher_gives_up(cluster):
    namespace = cluster.restricted_namespace("eviction")
    objects = rendered(EVERYTHING, namespace=namespace)
    _, _, head, worker = cluster.admitted(namespace, as_pods(objects))
    config = load_config(json.loads(only("ConfigMap", objects, "-job")["data"]["config.json"]))

    def seconds_to_eviction(pod):
        return {each.get("tolerationSeconds") for each in pod["spec"]["tolerations"]} - {None}

    assert seconds_to_eviction(head) == {300}  # the API server's default
    assert seconds_to_eviction(worker) == {60}
    assert (config.node_timeout, config.hang_timeout) == (1800, GuardConfig().hang_timeout)


@pytest.mark.parametrize(
    ("job", "seconds"),
    [
        ({}, 3000),
        ({"config": {"preemption_grace": 3299.5}}, 3310),
        ({"config": {"preemption_grace": 5}, "workers": {"terminationGracePeriodSeconds": 25}}, 25),
    ],
)
def test_kubernetes_and_ray_both_leave_a_deleted_pod_the_time_to_save(job, seconds):
    _, head, worker = ray_templates(only("RayJob", rendered({"job": job | {"enabled": True}})))
    for template, drain in ((head, 30), (worker, seconds)):
        variables = {each["name"]: each.get("value") for each in template["spec"]["containers"][0]["env"]}
        assert template["spec"]["terminationGracePeriodSeconds"] == seconds
        assert variables["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"] == str(drain)


def test_the_manuals_values_for_rdma_and_a_queue_reach_the_job(cluster):
    values = manuals_example("reference/chart.md")
    values["job"]["enabled"] = True
    objects = rendered(values, namespace="default")
    cluster.dry_run("default", objects)
    cluster.kubectl("create", "serviceaccount", "default")
    coordinator, submitter, head, worker = cluster.admitted("default", as_pods(objects))
    assert only("RayJob", objects)["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] == "research"
    assert worker["metadata"]["annotations"]["k8s.v1.cni.cncf.io/networks"] == "infiniband"
    assert worker["metadata"]["labels"]["team"] == "llm"
    assert (worker["spec"]["hostNetwork"], worker["spec"]["dnsPolicy"]) == (True, "ClusterFirstWithHostNet")
    assert "hostNetwork" not in head["spec"]
    [container] = worker["spec"]["containers"]
    assert {"rdma/hca_shared_devices_a", "nvidia.com/gpu"} <= container["resources"]["requests"].keys()
    assert container["securityContext"] == {
        "runAsUser": 0,
        "runAsNonRoot": False,
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"], "add": ["IPC_LOCK", "DAC_OVERRIDE"]},
    }
    assert "IPC_LOCK" not in json.dumps([coordinator, submitter])


def test_the_manuals_example_asks_for_sixteen_gpus():
    launch = only("ConfigMap", rendered(manuals_example("how-to/kubernetes.md")), "-job")["data"]["launch.sh"]
    assert all(words in launch for words in ("--workers 16", "--gpus-per-worker 1", "'--steps' '100000'"))


def test_selectors_find_the_coordinator_and_no_other_pod():
    objects = rendered(EVERYTHING)
    labels = [pod["metadata"]["labels"].items() for pod in as_pods(objects)]
    service, policy = only("Service", objects), only("NetworkPolicy", objects)
    for selector in (service["spec"]["selector"], policy["spec"]["podSelector"]["matchLabels"]):
        assert [selector.items() <= each for each in labels] == [True, False, False, False]
    monitor = only("ServiceMonitor", objects)["spec"]
    assert monitor["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()


def test_the_rules_select_the_job_that_the_monitor_sets(tmp_path):
    objects = rendered(
        EVERYTHING | {"prometheusRule": {"enabled": True, "runbookUrl": "https://wiki.test/r"}}
    )
    job = only("ServiceMonitor", objects)["spec"]["endpoints"][0]["relabelings"][0]["replacement"]
    source = (CHART / "files/alerts.yaml").read_text()
    expected = source.replace('"training-guard"', f'"{job}"').replace(
        "docs/runbook.md", "https://wiki.test/r"
    )
    rules = only("PrometheusRule", objects)["spec"]
    assert rules == yaml.safe_load(expected)
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump(rules))
    run(tool("promtool"), "check", "rules", tmp_path / "rules.yaml")
    assert only("ConfigMap", objects, "-dashboards")["data"] == {
        f"training-guard-{path.name}": path.read_text() for path in CHART.glob("files/dashboards/*")
    }


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"tls": {"enable": True}}, "enable"),
        ({"persistence": {"size": "10 GB"}}, "size"),
        ({"job": {"workers": {"pods": 0}}}, "pods"),
        ({"job": {"name": "../other"}}, "name"),
        ({"job": {"storage": {"url": "/not/shared"}}}, "url"),
        ({"job": {"enabled": True, "workers": {"hostNetwork": True}}}, "networkPolicy.extraClients"),
    ],
)
def test_a_wrong_value_is_refused_by_name(values, named):
    refused = helm("template", CHART, values=values, check=False)
    assert refused.returncode == 1
    assert named in refused.stderr


def test_the_packaged_chart_holds_the_dashboards_and_the_rules(tmp_path):
    helm("package", CHART, "--destination", tmp_path)
    [package] = tmp_path.iterdir()
    for template in ("templates/dashboards.yaml", "templates/prometheusrule.yaml"):
        packed, loose = (
            helm("template", chart, "--show-only", template, values=EVERYTHING).stdout
            for chart in (package, CHART)
        )
        assert packed == loose
        assert "guard_run_state" in packed


def test_the_chart_lints():
    assert "0 chart(s) failed" in helm("lint", "--strict", CHART, values=EVERYTHING).stdout
