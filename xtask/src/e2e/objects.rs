//! Kubernetes objects, with no more fields than they need. Names are like `namespace/name`.

use serde_json::{Value, json};

pub fn object(api_version: &str, kind: &str, name: &str, mut rest: Value) -> Value {
    (rest["apiVersion"], rest["kind"]) = (api_version.into(), kind.into());
    rest["metadata"]["name"] = name.rsplit('/').next().into();
    if let Some((namespace, _)) = name.split_once('/') {
        rest["metadata"]["namespace"] = namespace.into();
    }
    rest
}

/// A pod that meets the `restricted` level, labelled with its own name.
pub fn pod(name: &str, node: &str, image: &str) -> Value {
    let security = json!({
        "runAsNonRoot": true, "allowPrivilegeEscalation": false,
        "capabilities": { "drop": ["ALL"] }, "seccompProfile": { "type": "RuntimeDefault" },
    });
    let policy = if image.starts_with("127.") {
        "Always"
    } else {
        "Never"
    };
    let container = json!({ "name": "main", "image": image, "imagePullPolicy": policy, "securityContext": security });
    let spec = json!({ "nodeName": node, "terminationGracePeriodSeconds": 1, "automountServiceAccountToken": false, "enableServiceLinks": false, "containers": [container] });
    object(
        "v1",
        "Pod",
        name,
        json!({ "metadata": { "labels": { "app": name.rsplit('/').next() } }, "spec": spec }),
    )
}

/// Gives a registry's pod a readiness probe, these variables, and a volume at `/volume`.
pub fn serving(mut pod: Value, variables: &[(&str, &str)], mut volume: Value) -> Value {
    volume["name"] = "volume".into();
    pod["spec"]["volumes"] = json!([volume]);
    let container = &mut pod["spec"]["containers"][0];
    container["env"] = variables
        .iter()
        .map(|(name, value)| json!({ "name": name, "value": value }))
        .collect();
    container["volumeMounts"] = json!([{ "name": "volume", "mountPath": "/volume" }]);
    container["readinessProbe"] =
        json!({ "tcpSocket": { "port": 5000 }, "periodSeconds": 3, "timeoutSeconds": 10 });
    pod
}

/// A NodePort for port 5000 of the pods labelled `app`. Port 0 is a random one.
pub fn service(name: &str, app: Option<&str>, node_port: u16) -> Value {
    let spec = json!({ "type": "NodePort", "selector": app.map(|app| json!({ "app": app })), "ports": [{ "port": 5000, "nodePort": node_port }] });
    object("v1", "Service", name, json!({ "spec": spec }))
}
