//! barque's and kubeadm's config files, manifests, and a host's resolv.conf.

#![no_main]

use barque_core::config::{self, Config};
use barque_core::spec::ClusterSpec;
use barque_core::types::version::Version;
use barque_plan::render::resolv_conf;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = config::objects("f", bytes);
    resolv_conf::upstream_servers(&[("f".into(), String::from_utf8_lossy(bytes).into())]);
    if let Ok(config) = Config::parse("f", bytes) {
        let _ =
            config.over(&ClusterSpec::new(Version::new(1, 34, 3), [10, 0, 0, 1].into())).map(|spec| spec.validate());
    }
});
