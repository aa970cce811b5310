//! Certificate requests, certificates and keys, as PEM and as the DER within.

#![no_main]

use barque_pki::{csr, inspect, keys};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = inspect::describe(bytes);
    let wrapped = |label: &str| pem::encode(&pem::Pem::new(label, bytes));
    for text in [String::from_utf8_lossy(bytes).into_owned(), wrapped("CERTIFICATE REQUEST"), wrapped("CERTIFICATE")] {
        let _ = (csr::read(&text), inspect::pins(&text), keys::normalise(&text));
    }
});
