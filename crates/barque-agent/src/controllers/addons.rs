//! Applying the Kubernetes objects that barque owns, and putting back any that are deleted or changed.

use anyhow::{Context, Result};
use barque_cluster::api::{Api, Drift};
use barque_core::api::{Manifest, ObjectRef};
use barque_core::pki::certs::Ca;
use barque_core::pki::identity::Identity;
use barque_core::state::report::RepairKind;
use futures_util::future::join_all;
use k8s_openapi::api::core::v1::ConfigMap;
use serde_json::json;

use crate::recorder::Recorder;

/// Applies those that differ from what this control-plane node last applied. One that fails does not keep the others
/// out.
pub(super) async fn apply_new(api: &Api, wanted: &[Manifest], applied: &mut Vec<Manifest>) -> Result<()> {
    applied.retain(|object| wanted.contains(object));
    let new: Vec<&Manifest> = wanted.iter().filter(|object| !applied.contains(object)).collect();
    let outcomes = join_all(new.iter().map(|object| api.apply(object))).await;
    let mut first_failure = Ok(());
    for (object, outcome) in new.into_iter().zip(outcomes) {
        if outcome.is_ok() {
            applied.push(object.clone());
        }
        first_failure = first_failure.and(outcome.map(drop).with_context(|| format!("cannot apply {object}")));
    }
    first_failure
}

/// An apply changes nothing in an object that is as it should be, so any difference was somebody's edit.
pub(super) async fn put_back(api: &Api, recorder: &Recorder, applied: &[Manifest]) -> Result<()> {
    let mut first_failure = Ok(());
    for object in applied {
        match api.reapply(object).await.with_context(|| format!("cannot apply {object}")) {
            Ok(None) => {}
            Ok(Some(drift)) => {
                let event = if drift == Drift::Deleted { "deleted" } else { "changed" };
                recorder.repaired(RepairKind::Record, format!("{object} was {event}, and was put back"), None);
            }
            Err(error) => first_failure = first_failure.and(Err(error)),
        }
    }
    first_failure
}

/// Tells aggregated API servers which CAs vouch for clients. The API servers only ever add to that list.
pub(super) async fn publish_client_cas(api: &Api, identity: &Identity) -> Result<()> {
    let of = |ca: Ca| identity.client_cas(ca).unwrap_or_else(|| identity.authority(ca).trusted.clone());
    let data = json!({"client-ca-file": of(Ca::Cluster), "requestheader-client-ca-file": of(Ca::FrontProxy)});
    let at = ObjectRef::<ConfigMap>::in_system("extension-apiserver-authentication");
    api.merge(&at, json!({"data": data})).await?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::*;

    #[tokio::test]
    async fn an_object_that_is_deleted_during_the_audit_is_reported() {
        let fixture = Fixture::new(1);
        let manifest = Manifest::config_map(&ObjectRef::in_system("owned"), json!({}));
        for (uid_after_apply, expected) in [("first", None), ("second", Some(Drift::Deleted))] {
            let (api, _) = fixture.api(move |request| {
                let uid = if request.starts_with("GET") { "first" } else { uid_after_apply };
                Some((200, json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"uid": uid}})))
            });
            assert_eq!(api.reapply(&manifest).await.unwrap(), expected);
        }
    }
}
