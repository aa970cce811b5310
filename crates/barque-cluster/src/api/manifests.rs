//! Applying objects of any kind.

use std::collections::BTreeMap;

use http::Method;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;

use super::{Api, Error};

impl Api {
    /// Namespaces and definitions go first. One object that fails does not keep the others out.
    pub async fn apply_all(&self, objects: &[Value]) -> Result<(), Error> {
        let (mut ordered, mut groups, mut outcome) = (objects.iter().collect::<Vec<_>>(), BTreeMap::new(), Ok(()));
        ordered.sort_by_key(|object| object["kind"] != "Namespace" && object["kind"] != "CustomResourceDefinition");
        for object in ordered {
            let label = format!("{} {}", text(&object["kind"]), text(&object["metadata"]["name"]));
            outcome = outcome.and(self.apply_any(object, &mut groups).await.map_err(|error| match error {
                Error::Status { code, message } => Error::Status { code, message: format!("{label}: {message}") },
                other => other,
            }));
        }
        outcome
    }

    async fn apply_any(&self, object: &Value, groups: &mut BTreeMap<String, Value>) -> Result<(), Error> {
        let version = text(&object["apiVersion"]);
        let root = format!("/{}/{version}", if version.contains('/') { "apis" } else { "api" });
        if !groups.contains_key(&root) {
            groups.insert(root.clone(), self.get(&root).await?.unwrap_or_default());
        }
        let mut resources = groups[&root]["resources"].as_array().into_iter().flatten();
        let resource =
            resources.find(|resource| resource["kind"] == object["kind"] && !text(&resource["name"]).contains('/'));
        let resource = resource.ok_or_else(|| Error::Status {
            code: 404,
            message: format!("the cluster knows no such kind in {version}"),
        })?;
        let segment = |value: &str| utf8_percent_encode(value, NON_ALPHANUMERIC).to_string();
        let namespace =
            format!("/namespaces/{}", segment(object["metadata"]["namespace"].as_str().unwrap_or("default")));
        let scope = if resource["namespaced"] == true { namespace.as_str() } else { "" };
        let path = format!(
            "{root}{scope}/{}/{}?fieldManager=barque-manifests&force=true",
            text(&resource["name"]),
            segment(text(&object["metadata"]["name"]))
        );
        self.call(Method::PATCH, &path, Some(("application/apply-patch+yaml", object))).await.map(drop)
    }
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}
