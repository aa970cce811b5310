//! Listing collections.

use http::Method;
use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use super::{Api, Error};

const PAGE: usize = 200;

/// The items stay text, because parsed together they would take twenty times the memory.
#[derive(Deserialize)]
struct Page<'a> {
    metadata: Value,
    #[serde(borrow)]
    items: Option<Vec<&'a RawValue>>,
}

impl Api {
    /// For small collections. Empty, too, if the server knows no such kind.
    pub async fn list(&self, path: &str) -> Result<Vec<Value>, Error> {
        let items = self.get(path).await?.and_then(|mut list| list.get_mut("items").map(Value::take));
        Ok(if let Some(Value::Array(items)) = items { items } else { Vec::new() })
    }

    /// Lists in pages, and keeps only what `read` makes of each object.
    pub async fn collect<T>(&self, path: &str, read: impl Fn(&Value) -> Option<T>) -> Result<Vec<T>, Error> {
        Ok(self.collect_with_version(path, read).await?.0)
    }

    /// With the version from which a watch misses nothing.
    pub(super) async fn collect_with_version<T>(
        &self,
        path: &str,
        read: impl Fn(&Value) -> Option<T>,
    ) -> Result<(Vec<T>, String), Error> {
        let (separator, mut token, mut found) = (if path.contains('?') { '&' } else { '?' }, String::new(), Vec::new());
        loop {
            let bytes =
                self.exchange(Method::GET, &format!("{path}{separator}limit={PAGE}&continue={token}"), None).await?;
            let page: Page<'_> = serde_json::from_slice(&bytes).map_err(|error| self.transport(&error))?;
            for item in page.items.into_iter().flatten() {
                found.extend(read(&serde_json::from_str(item.get()).map_err(|error| self.transport(&error))?));
            }
            let text = |key: &str| page.metadata[key].as_str().unwrap_or_default().to_owned();
            token = text("continue");
            if token.is_empty() {
                return Ok((found, text("resourceVersion")));
            }
        }
    }
}
