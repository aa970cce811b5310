//! Where the programs under test are.

use std::path::{Path, PathBuf};

/// The directory that `scripts/provision` fills.
pub fn kit() -> PathBuf {
    std::env::var_os("BARQUE_KIT").map_or("/var/tmp/barque-test-kit".into(), PathBuf::from)
}

/// The directory of the built binaries. Test programs lie one level below it.
pub(crate) fn built() -> PathBuf {
    let own = std::env::current_exe().unwrap();
    let has_binaries = |directory: &&Path| directory.join("barque").is_file() && directory.join("barque-lab").is_file();
    own.ancestors().find(has_binaries).expect("barque is not built: run scripts/test").to_owned()
}

/// The barque under test. Benchmarks and the soak name the one that ships.
pub(crate) fn barque() -> PathBuf {
    std::env::var_os("BARQUE_LAB_BINARY").map_or_else(|| built().join("barque"), PathBuf::from)
}
