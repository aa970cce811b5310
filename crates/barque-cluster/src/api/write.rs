//! Creating, changing and deleting objects.

use barque_core::api::cluster::Cluster;
use barque_core::api::{FIELD_MANAGER, KindInfo, Manifest, Object, ObjectRef};
use barque_core::types::secret::Secret;
use k8s_openapi::api::authentication::v1::{
    TokenRequest, TokenRequestSpec, TokenReview, TokenReviewSpec, TokenReviewStatus,
};
use k8s_openapi::api::core::v1::{Pod, ServiceAccount};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::api::{
    ApiResource, DeleteParams, DynamicObject, EvictParams, ListParams, Patch, PatchParams, PostParams, Preconditions,
};
use serde_json::{Value, json};

use super::client::Api;
use super::error::{Error, bad_config};
use super::read::unless_missing;

impl Api {
    /// One client type serves every kind, so that each verb is compiled once.
    pub(super) fn untyped(&self, kind: KindInfo, namespace: Option<&str>) -> kube::Api<DynamicObject> {
        let resource = ApiResource {
            group: kind.group.into(),
            version: kind.version.into(),
            api_version: kind.api_version.into(),
            kind: kind.kind.into(),
            plural: kind.plural.into(),
        };
        match namespace {
            Some(namespace) => kube::Api::namespaced_with(self.client.clone(), namespace, &resource),
            None => kube::Api::all_with(self.client.clone(), &resource),
        }
    }

    fn client_for<K: Object>(&self, at: &ObjectRef<K>) -> kube::Api<DynamicObject> {
        self.untyped(KindInfo::of::<K>(), at.namespace.as_deref())
    }

    fn client_for_manifest(&self, manifest: &Manifest) -> kube::Api<DynamicObject> {
        self.untyped(manifest.kind, manifest.metadata.namespace.as_deref())
    }

    pub async fn create(&self, manifest: &Manifest) -> Result<ObjectMeta, Error> {
        self.post(manifest, false).await
    }

    /// Whether the object would be accepted. Admission runs, and nothing is stored.
    pub async fn try_create(&self, manifest: &Manifest) -> Result<(), Error> {
        self.post(manifest, true).await.map(drop)
    }

    async fn post(&self, manifest: &Manifest, dry_run: bool) -> Result<ObjectMeta, Error> {
        let object = serde_json::from_value(manifest.to_json()).map_err(bad_config)?;
        let params = PostParams { dry_run, ..PostParams::default() };
        Ok(self.call(async || self.client_for_manifest(manifest).create(&params, &object).await).await?.metadata)
    }

    /// Replaces the whole object. It fails with 409 unless the manifest has the current `resourceVersion`.
    pub async fn overwrite(&self, manifest: &Manifest) -> Result<ObjectMeta, Error> {
        let object = serde_json::from_value(manifest.to_json()).map_err(bad_config)?;
        let client = self.client_for_manifest(manifest);
        Ok(self.call(async || client.replace(manifest.name(), &PostParams::default(), &object).await).await?.metadata)
    }

    /// Server-side apply: sets the manifest's fields, and leaves other managers' fields alone.
    pub async fn apply(&self, manifest: &Manifest) -> Result<ObjectMeta, Error> {
        Ok(self.apply_with(manifest, true).await?.metadata)
    }

    /// Fails with 409 rather than change a field that somebody else has set. Returns whether the object has a status.
    pub async fn apply_without_force(&self, manifest: &Manifest) -> Result<bool, Error> {
        Ok(!self.apply_with(manifest, false).await?.data["status"].is_null())
    }

    /// Applies the manifest again, and reports whether the object had been changed or deleted.
    pub async fn reapply(&self, manifest: &Manifest) -> Result<Option<Drift>, Error> {
        let content = |mut object: DynamicObject| {
            object.data["status"] = Value::Null;
            object.data
        };
        let before = self.call(async || self.client_for_manifest(manifest).get(manifest.name()).await).await;
        let before = unless_missing(before)?;
        let after = self.apply_with(manifest, true).await?;
        // Another uid means that the object was deleted between the two requests.
        Ok(match before.filter(|before| before.metadata.uid == after.metadata.uid) {
            None => Some(Drift::Deleted),
            Some(before) => (content(before) != content(after)).then_some(Drift::Changed),
        })
    }

    async fn apply_with(&self, manifest: &Manifest, force: bool) -> Result<DynamicObject, Error> {
        let params = PatchParams { force, ..PatchParams::apply(FIELD_MANAGER) };
        let patch = Patch::Apply(manifest.to_json());
        self.call(async || self.client_for_manifest(manifest).patch(manifest.name(), &params, &patch).await).await
    }

    /// A JSON merge patch.
    pub async fn merge<K: Object>(&self, at: &ObjectRef<K>, patch: Value) -> Result<ObjectMeta, Error> {
        self.patch(self.client_for(at), &at.name, None, patch).await
    }

    /// A JSON merge patch that fails with 409 unless the object is still as it was read.
    pub async fn update<K: Object>(&self, read: &K, patch: Value) -> Result<ObjectMeta, Error> {
        self.merge(&read.reference(), with_resource_version(read.metadata(), patch)).await
    }

    /// [`Self::update`], for a subresource such as `status`, `scale` or `approval`.
    pub async fn update_subresource<K: Object>(&self, read: &K, subresource: &str, patch: Value) -> Result<(), Error> {
        self.merge_subresource(&read.reference(), subresource, with_resource_version(read.metadata(), patch)).await
    }

    pub async fn merge_subresource<K: Object>(
        &self,
        at: &ObjectRef<K>,
        subresource: &str,
        patch: Value,
    ) -> Result<(), Error> {
        self.patch(self.client_for(at), &at.name, Some(subresource), patch).await.map(drop)
    }

    async fn patch(
        &self,
        client: kube::Api<DynamicObject>,
        name: &str,
        subresource: Option<&str>,
        patch: Value,
    ) -> Result<ObjectMeta, Error> {
        let patch = Patch::Merge(patch);
        let params = PatchParams::default();
        let request = async || match subresource {
            Some(subresource) => client.patch_subresource(subresource, name, &params, &patch).await,
            None => client.patch(name, &params, &patch).await,
        };
        Ok(self.call(request).await?.metadata)
    }

    /// Fails with 409 unless the resource is still as it was read. Its type keeps every field, so it can be written
    /// whole.
    pub async fn replace_cluster(&self, cluster: &Cluster) -> Result<ObjectMeta, Error> {
        let client = self.client_for(&cluster.reference());
        let object = to_dynamic(cluster)?;
        Ok(self.call(async || client.replace(cluster.name(), &PostParams::default(), &object).await).await?.metadata)
    }

    pub async fn replace_cluster_status(&self, cluster: &Cluster, dry_run: bool) -> Result<(), Error> {
        let client = self.client_for(&cluster.reference());
        let object = to_dynamic(cluster)?;
        let params = PostParams { dry_run, ..PostParams::default() };
        self.call(async || client.replace_status(cluster.name(), &params, &object).await).await.map(drop)
    }

    /// Returns whether there was anything to delete.
    pub async fn delete<K: Object>(&self, at: &ObjectRef<K>) -> Result<bool, Error> {
        self.delete_with(self.client_for(at), &at.name, DeleteParams::default()).await
    }

    pub async fn delete_manifest(&self, manifest: &Manifest) -> Result<bool, Error> {
        self.delete_with(self.client_for_manifest(manifest), manifest.name(), DeleteParams::default()).await
    }

    /// Deletes the pod without waiting for its kubelet to confirm that it has stopped.
    pub async fn delete_at_once(&self, pod: &ObjectRef<Pod>) -> Result<bool, Error> {
        self.delete_with(self.client_for(pod), &pod.name, DeleteParams::default().grace_period(0)).await
    }

    /// Fails with 409 unless the object is still as it was read.
    pub async fn delete_unchanged<K: Object>(&self, read: &K) -> Result<bool, Error> {
        let unchanged = Preconditions { resource_version: read.metadata().resource_version.clone(), uid: None };
        self.delete_with(
            self.client_for(&read.reference()),
            read.name(),
            DeleteParams::default().preconditions(unchanged),
        )
        .await
    }

    async fn delete_with(
        &self,
        client: kube::Api<DynamicObject>,
        name: &str,
        params: DeleteParams,
    ) -> Result<bool, Error> {
        Ok(unless_missing(self.call(async || client.delete(name, &params).await).await)?.is_some())
    }

    pub async fn delete_pods_in(&self, namespace: &str) -> Result<(), Error> {
        let pods = self.untyped(KindInfo::of::<Pod>(), Some(namespace));
        self.call(async || pods.delete_collection(&DeleteParams::default(), &ListParams::default()).await)
            .await
            .map(drop)
    }

    /// Returns false if a PodDisruptionBudget forbids the eviction.
    pub async fn evict(&self, pod: &ObjectRef<Pod>) -> Result<bool, Error> {
        let pods = kube::Api::<Pod>::namespaced(self.client.clone(), pod.namespace.as_deref().unwrap_or_default());
        match self.call(async || pods.evict(&pod.name, &EvictParams::default()).await).await {
            Err(error) if error.code() == Some(429) => Ok(false),
            outcome => unless_missing(outcome).map(|_| true),
        }
    }

    /// A token of the account that lasts for ten minutes.
    pub async fn request_token(&self, account: &ObjectRef<ServiceAccount>) -> Result<Secret, Error> {
        let accounts = kube::Api::<ServiceAccount>::namespaced(
            self.client.clone(),
            account.namespace.as_deref().unwrap_or_default(),
        );
        let request = TokenRequest {
            spec: TokenRequestSpec { expiration_seconds: Some(600), ..TokenRequestSpec::default() },
            ..TokenRequest::default()
        };
        let issued = self
            .call(async || accounts.create_token_request(&account.name, &PostParams::default(), &request).await)
            .await?;
        Ok(issued.status.map(|status| status.token).unwrap_or_default().into())
    }

    pub async fn review_token(&self, token: &Secret) -> Result<TokenReviewStatus, Error> {
        let reviews = kube::Api::<TokenReview>::all(self.client.clone());
        let review = TokenReview {
            spec: TokenReviewSpec { token: Some(token.expose().into()), audiences: None },
            ..TokenReview::default()
        };
        Ok(self.call(async || reviews.create(&PostParams::default(), &review).await).await?.status.unwrap_or_default())
    }
}

/// What had happened to an object since it was applied.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Drift {
    Deleted,
    Changed,
}

fn with_resource_version(read: &ObjectMeta, mut patch: Value) -> Value {
    patch["metadata"]["resourceVersion"] = json!(read.resource_version);
    patch
}

fn to_dynamic(cluster: &Cluster) -> Result<DynamicObject, Error> {
    let kind = KindInfo::of::<Cluster>();
    let mut object = json!(cluster);
    barque_core::merge(&mut object, &json!({"apiVersion": kind.api_version, "kind": kind.kind}));
    serde_json::from_value(object).map_err(bad_config)
}
