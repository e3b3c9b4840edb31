//! The API server, reached as kubectl would.

use std::{fmt, path::PathBuf, time::Duration};

use anyhow::{Context, Result, anyhow};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{
        ApiResource, DeleteParams, DynamicObject, GetParams, GroupVersionKind, ListParams,
        ObjectList, Patch, PatchParams, PostParams,
    },
    config::Kubeconfig,
    core::Request,
};
use serde::{Serialize, de::DeserializeOwned};

use crate::{
    config::ConfigError,
    discovery::api::{self, ApiServer},
    problem::Problem,
};

/// Marks what install made. Its value is the installation's namespace.
pub const OWNER_LABEL: &str = "towline/installation";

pub struct ConnectOptions {
    pub kubeconfig: Option<PathBuf>,
    pub context: Option<String>,
    pub namespace: Option<String>,
}

impl ConnectOptions {
    /// Never the context's namespace: towline needs one of its own.
    pub fn namespace(&self) -> &str {
        self.namespace.as_deref().unwrap_or("towline")
    }

    async fn server(&self) -> Result<ApiServer, ConfigError> {
        let load = async {
            let file = match &self.kubeconfig {
                Some(path) => Kubeconfig::read_from(path)?,
                None => Kubeconfig::read()?,
            };
            ApiServer::from_kubeconfig(file, self.context.clone()).await
        };
        let in_pod = || {
            ApiServer::in_cluster().filter(|_| self.kubeconfig.is_none() && self.context.is_none())
        };
        load.await.or_else(|error| {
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

/// One of k8s-openapi's types.
pub trait TypedObject: Resource<DynamicType = ()> + Clone + Serialize + DeserializeOwned {}

impl<K: Resource<DynamicType = ()> + Clone + Serialize + DeserializeOwned> TypedObject for K {}

/// The same object, as one of any kind.
pub fn to_dynamic(object: &impl TypedObject) -> DynamicObject {
    serde_json::from_value(serde_json::json!(object)).expect("every object has a kind and metadata")
}

/// A kind by its names, for those that k8s-openapi lacks and for handling all alike.
pub fn api_resource(api_version: &str, kind: &str) -> ApiResource {
    let (group, version) = api_version.rsplit_once('/').unwrap_or(("", api_version));
    let mut resource = ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, kind));
    if kind == "SecurityContextConstraints" {
        resource.plural = kind.to_lowercase();
    }
    resource
}

/// Names an object.
#[derive(Clone, PartialEq)]
pub struct ObjectId {
    pub kind: ApiResource,
    pub namespace: Option<String>,
    pub name: String,
}

impl ObjectId {
    pub fn of(object: &DynamicObject) -> Self {
        let types = object.types.clone().unwrap_or_default();
        Self {
            kind: api_resource(&types.api_version, &types.kind),
            namespace: object.namespace(),
            name: object.name_any(),
        }
    }

    pub fn is<K: TypedObject>(&self) -> bool {
        self.kind.kind == K::kind(&())
    }
}

impl fmt::Display for ObjectId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.namespace {
            Some(namespace) => write!(f, "{} {namespace}/{}", self.kind.kind, self.name),
            None => write!(f, "{} {}", self.kind.kind, self.name),
        }
    }
}

/// A request that failed, in the API server's own words.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct ApiError {
    /// Zero if there was no answer.
    pub code: u16,
    pub message: String,
}

impl ApiError {
    pub fn is_rbac_denial(&self) -> bool {
        self.message.contains("is forbidden: User") || self.message.contains("attempting to grant")
    }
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
                message: api::explain(&other),
            },
        }
    }
}

/// Adds the remedy where it was RBAC that refused.
pub fn explain_rbac(error: ApiError) -> anyhow::Error {
    if error.is_rbac_denial() {
        let cause = format!("RBAC blocks it: {error}");
        Problem::new(cause, "use the kubeconfig of a cluster administrator").into()
    } else {
        error.into()
    }
}

pub struct Cluster {
    pub client: Client,
    pub namespace: String,
}

impl Cluster {
    pub async fn connect(connection: &ConnectOptions) -> Result<Self> {
        let server = connection.server().await?;
        let host = server.config.cluster_url.host().unwrap_or("").to_owned();
        let client = server
            .client(Duration::from_secs(60))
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

    fn api_of(&self, id: &ObjectId) -> Api<DynamicObject> {
        match &id.namespace {
            Some(namespace) => Api::namespaced_with(self.client.clone(), namespace, &id.kind),
            None => Api::all_with(self.client.clone(), &id.kind),
        }
    }

    pub async fn get<K: TypedObject>(
        &self,
        namespace: Option<&str>,
        name: &str,
    ) -> Result<Option<K>, ApiError> {
        let request = Request::new(K::url_path(&(), namespace)).get(name, &GetParams::default());
        match self.send(request).await {
            Err(ApiError { code: 404, .. }) => Ok(None),
            found => found.map(Some),
        }
    }

    pub async fn get_dynamic(&self, id: &ObjectId) -> Result<Option<DynamicObject>, ApiError> {
        Ok(self.api_of(id).get_opt(&id.name).await?)
    }

    /// The objects with these labels, in `namespace` or anywhere.
    pub async fn list<K: TypedObject>(
        &self,
        namespace: Option<&str>,
        labels: &str,
    ) -> Result<Vec<K>, ApiError> {
        self.list_at(K::url_path(&(), namespace), labels).await
    }

    /// The objects of a kind that this installation made, in any namespace.
    pub async fn owned(&self, kind: &ApiResource) -> Result<Vec<(ObjectId, ObjectMeta)>, ApiError> {
        let labels = format!("{OWNER_LABEL}={}", self.namespace);
        let path = DynamicObject::url_path(kind, None);
        let objects: Vec<DynamicObject> = self.list_at(path, &labels).await?;
        let identify = |object: DynamicObject| {
            let id = ObjectId {
                kind: kind.clone(),
                ..ObjectId::of(&object)
            };
            (id, object.metadata)
        };
        Ok(objects.into_iter().map(identify).collect())
    }

    /// Lists in pages. A kind that the cluster does not know has no objects.
    async fn list_at<K: Clone + DeserializeOwned>(
        &self,
        path: String,
        labels: &str,
    ) -> Result<Vec<K>, ApiError> {
        let request = Request::new(path);
        let mut params = ListParams::default().labels(labels).limit(500);
        let mut all = Vec::new();
        loop {
            let page: ObjectList<K> = match self.send(request.list(&params)).await {
                Err(ApiError { code: 404, .. }) => return Ok(all),
                page => page?,
            };
            all.extend(page.items);
            params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if params.continue_token.is_none() {
                return Ok(all);
            }
        }
    }

    /// Returns the object as admitted.
    pub async fn create<K: TypedObject>(&self, object: &K, dry_run: bool) -> Result<K, ApiError> {
        let request = Request::new(K::url_path(&(), object.meta().namespace.as_deref()));
        let params = PostParams {
            dry_run,
            ..PostParams::default()
        };
        let body = serde_json::json!(object).to_string();
        self.send(request.create(&params, body.into())).await
    }

    async fn send<T: DeserializeOwned>(
        &self,
        request: Result<http::Request<Vec<u8>>, kube::core::request::Error>,
    ) -> Result<T, ApiError> {
        let request = request.map_err(kube::Error::BuildRequest)?;
        Ok(self.client.request(request).await?)
    }

    pub fn owns(&self, object: &impl Resource) -> bool {
        object.labels().get(OWNER_LABEL) == Some(&self.namespace)
    }

    /// Server-side apply.
    pub async fn apply(&self, object: &DynamicObject, dry_run: bool) -> Result<(), ApiError> {
        let id = ObjectId::of(object);
        let params = PatchParams {
            dry_run,
            ..PatchParams::apply("towline").force()
        };
        self.api_of(&id)
            .patch(&id.name, &params, &Patch::Apply(object))
            .await?;
        Ok(())
    }

    pub async fn apply_all(&self, objects: &[DynamicObject]) -> Result<()> {
        for object in objects {
            let applied = self.apply(object, false).await.map_err(explain_rbac);
            applied.with_context(|| format!("cannot apply {}", ObjectId::of(object)))?;
        }
        Ok(())
    }

    pub async fn delete(&self, id: &ObjectId) -> Result<()> {
        let deleted = self
            .api_of(id)
            .delete(&id.name, &DeleteParams::background())
            .await;
        match deleted.map_err(ApiError::from) {
            Ok(_) | Err(ApiError { code: 404, .. }) => Ok(()),
            Err(error) => Err(error).with_context(|| format!("cannot delete {id}")),
        }
    }
}
