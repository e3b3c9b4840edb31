//! The API server, reached as kubectl would, and objects of any kind as JSON.

use std::{fmt, path::PathBuf, time::Duration};

use anyhow::{Context, Result, anyhow};
use kube::{
    Api, Client, Config,
    api::{
        ApiResource, DeleteParams, DynamicObject, GroupVersionKind, ListParams, Patch, PatchParams,
    },
    config::{KubeConfigOptions, Kubeconfig},
};
use serde_json::Value;

use crate::{config::ConfigError, discovery::api, text};

/// Marks what install made. Its value is the installation's namespace.
pub const OWNER_LABEL: &str = "towline/installation";

pub struct Connection {
    pub kubeconfig: Option<PathBuf>,
    pub context: Option<String>,
    pub namespace: Option<String>,
}

impl Connection {
    /// Never the context's namespace: towline needs one of its own.
    pub fn namespace(&self) -> &str {
        self.namespace.as_deref().unwrap_or("towline")
    }

    async fn config(&self) -> Result<Config, ConfigError> {
        let options = KubeConfigOptions {
            context: self.context.clone(),
            ..KubeConfigOptions::default()
        };
        let loaded = match &self.kubeconfig {
            Some(path) => {
                async {
                    Config::from_custom_kubeconfig(Kubeconfig::read_from(path)?, &options).await
                }
                .await
            }
            None => Config::from_kubeconfig(&options).await,
        };
        let in_pod = || {
            Config::incluster()
                .ok()
                .filter(|_| self.kubeconfig.is_none() && self.context.is_none())
        };
        loaded.or_else(|error| {
            // A parser's message may quote the file, which holds credentials.
            let cause = match error {
                kube::config::KubeconfigError::Parse(_) => "it is not valid".to_owned(),
                other => other.to_string(),
            };
            in_pod().ok_or_else(|| {
                ConfigError::new(
                    "kubeconfig",
                    format!("{cause}; check --kubeconfig, KUBECONFIG and --context"),
                )
            })
        })
    }
}

/// Names an object.
#[derive(Clone, PartialEq)]
pub struct Id {
    pub api_version: String,
    pub kind: String,
    pub namespace: Option<String>,
    pub name: String,
}

impl Id {
    pub fn new(api_version: &str, kind: &str, namespace: Option<&str>, name: &str) -> Self {
        Self {
            api_version: api_version.into(),
            kind: kind.into(),
            namespace: namespace.map(Into::into),
            name: name.into(),
        }
    }

    pub fn of(object: &Value) -> Self {
        let meta = &object["metadata"];
        Self::new(
            word(&object["apiVersion"]),
            word(&object["kind"]),
            meta["namespace"].as_str(),
            word(&meta["name"]),
        )
    }
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let namespace = self
            .namespace
            .as_ref()
            .map(|namespace| format!("{namespace}/"));
        write!(
            f,
            "{} {}{}",
            self.kind,
            namespace.unwrap_or_default(),
            self.name
        )
    }
}

/// A string, or else an empty one.
pub fn word(value: &Value) -> &str {
    value.as_str().unwrap_or("")
}

/// A list's items, or else none.
pub fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// A request that failed, in the API server's own words.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct ApiError {
    /// Zero if there was no answer.
    pub code: u16,
    pub message: String,
}

impl From<kube::Error> for ApiError {
    fn from(error: kube::Error) -> Self {
        match error {
            kube::Error::Api(status) => Self {
                code: status.code,
                message: status.message,
            },
            other => Self {
                code: 0,
                message: text::explain(&other),
            },
        }
    }
}

/// Adds the remedy where it was RBAC that refused.
pub fn explain_rbac(refusal: ApiError) -> anyhow::Error {
    let by_rbac = refusal.message.contains("is forbidden: User")
        || refusal.message.contains("attempting to grant");
    if by_rbac {
        anyhow!("RBAC blocks it: {refusal}; use the kubeconfig of a cluster administrator")
    } else {
        refusal.into()
    }
}

pub struct Cluster {
    pub client: Client,
    pub namespace: String,
}

impl Cluster {
    pub async fn connect(connection: &Connection) -> Result<Self> {
        let config = connection.config().await?;
        let host = config.cluster_url.host().unwrap_or("").to_owned();
        let client = api::client(config, Duration::from_secs(60))
            .map_err(|problem| ConfigError::new("kubeconfig", problem))?;
        let answer = client.apiserver_version().await;
        answer.map_err(|error| {
            anyhow!(
                "cannot use the API server at {host}: {}",
                ApiError::from(error)
            )
        })?;
        Ok(Self {
            client,
            namespace: connection.namespace().to_owned(),
        })
    }

    fn api(&self, api_version: &str, kind: &str, namespace: Option<&str>) -> Api<DynamicObject> {
        let (group, version) = api_version.rsplit_once('/').unwrap_or(("", api_version));
        let mut resource = ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, kind));
        if kind == "SecurityContextConstraints" {
            resource.plural = kind.to_lowercase();
        }
        match namespace {
            Some(namespace) => Api::namespaced_with(self.client.clone(), namespace, &resource),
            None => Api::all_with(self.client.clone(), &resource),
        }
    }

    fn api_of(&self, id: &Id) -> Api<DynamicObject> {
        self.api(&id.api_version, &id.kind, id.namespace.as_deref())
    }

    pub async fn get(&self, id: &Id) -> Result<Option<Value>, ApiError> {
        Ok(self
            .api_of(id)
            .get_opt(&id.name)
            .await?
            .map(|object| serde_json::json!(object)))
    }

    /// Lists in pages. A kind that the cluster does not know has no objects.
    pub async fn list(
        &self,
        api_version: &str,
        kind: &str,
        namespace: Option<&str>,
        labels: &str,
    ) -> Result<Vec<Value>, ApiError> {
        let (api, mut all) = (self.api(api_version, kind, namespace), Vec::new());
        let mut params = ListParams::default().labels(labels).limit(500);
        loop {
            let page = match api.list(&params).await.map_err(ApiError::from) {
                Err(ApiError { code: 404, .. }) => return Ok(all),
                page => page?,
            };
            all.extend(page.items.into_iter().map(|object| {
                let mut object = serde_json::json!(object);
                (object["apiVersion"], object["kind"]) = (api_version.into(), kind.into());
                object
            }));
            params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if params.continue_token.is_none() {
                return Ok(all);
            }
        }
    }

    /// The objects of a kind that this installation made, in `namespace` or anywhere.
    pub async fn owned(
        &self,
        api_version: &str,
        kind: &str,
        namespace: Option<&str>,
    ) -> Result<Vec<Value>, ApiError> {
        self.list(
            api_version,
            kind,
            namespace,
            &format!("{OWNER_LABEL}={}", self.namespace),
        )
        .await
    }

    pub fn owns(&self, object: &Value) -> bool {
        object["metadata"]["labels"][OWNER_LABEL] == *self.namespace
    }

    /// Server-side apply. Returns the object as admitted.
    pub async fn apply(&self, object: &Value, dry_run: bool) -> Result<Value, ApiError> {
        let (id, params) = (
            Id::of(object),
            PatchParams {
                dry_run,
                ..PatchParams::apply("towline").force()
            },
        );
        Ok(serde_json::json!(
            self.api_of(&id)
                .patch(&id.name, &params, &Patch::Apply(object))
                .await?
        ))
    }

    pub async fn apply_all(&self, objects: &[Value]) -> Result<()> {
        for object in objects {
            self.apply(object, false)
                .await
                .with_context(|| format!("cannot apply {}", Id::of(object)))?;
        }
        Ok(())
    }

    pub async fn delete(&self, id: &Id) -> Result<()> {
        match self
            .api_of(id)
            .delete(&id.name, &DeleteParams::background())
            .await
            .map_err(ApiError::from)
        {
            Ok(_) | Err(ApiError { code: 404, .. }) => Ok(()),
            Err(refusal) => Err(refusal).with_context(|| format!("cannot delete {id}")),
        }
    }
}
