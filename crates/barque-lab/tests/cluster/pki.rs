//! kubeadm's certificates and tokens, in both directions.

use barque_lab::{Lab, step};

use crate::support::*;

const TABLE: [&str; 7] = [
    "apiserver",
    "apiserver-kubelet-client",
    "front-proxy-client",
    "etcd/server",
    "etcd/peer",
    "etcd/healthcheck-client",
    "apiserver-etcd-client",
];

#[test]
fn kubeadms_files_are_imported_and_ours_satisfy_kubeadm() {
    let lab = Lab::start();
    let [m1, m2] = &[1, 2].map(|number| lab.host(&format!("m{number}"), number));
    let kubeadm_certs = "kubeadm init phase certs all --kubernetes-version v1.34.3";
    m1.sh(kubeadm_certs).ok();

    step("certs generate works offline, and writes kubeadm's table", || {
        m1.sh("unshare --net barque certs generate --cert-dir /tmp/ours --apiserver-advertise-address 10.77.0.1").ok();
        let facts = |folder: &str, stem: &str| {
            m1.sh(&format!("openssl x509 -in {folder}/{stem}.crt -noout -subject -issuer -ext extendedKeyUsage")).ok()
        };
        for stem in TABLE {
            assert_eq!(facts("/tmp/ours", stem), facts("/etc/kubernetes/pki", stem));
        }
        m1.sh("openssl verify -x509_strict -CAfile /tmp/ours/ca.crt /tmp/ours/apiserver.crt; openssl x509 -in /tmp/ours/ca.crt -text | grep P-256").ok();
        let checked = m1.sh(&format!("{kubeadm_certs} --cert-dir /tmp/ours")).ok();
        assert!(!checked.contains("Generating"), "{checked}");
        assert!(
            m1.sh("barque certs generate --cert-dir /tmp/ours --apiserver-advertise-address 10.77.0.1")
                .ok()
                .contains("up to date")
        );
    });

    step("a damaged or half-present CA is refused, not replaced", || {
        m1.sh("rm /tmp/ours/ca.key; barque init --cert-dir /tmp/ours")
            .fails(2, &["ca.crt is there, but", "ca.key is not"]);
        m1.sh("cp /tmp/ours/sa.key /tmp/ours/ca.key; barque init --cert-dir /tmp/ours")
            .fails(2, &["ca.crt", "the key does not belong to it"]);
        m1.sh("truncate -s 90 /tmp/ours/ca.key; barque init --cert-dir /tmp/ours")
            .fails(2, &["ca.key", "no readable private key"]);
    });

    let command = step("init imports kubeadm's RSA files", || {
        let shared = "sha256sum /etc/kubernetes/pki/{ca.crt,ca.key,sa.key,sa.pub,etcd/ca.key,front-proxy-ca.key}";
        let before = m1
            .sh(&format!("kubeadm init phase kubeconfig admin --kubernetes-version v1.34.3 >/dev/null; {shared}"))
            .ok();
        let command = init(
            m1,
            &format!(
                "--cert-dir /etc/kubernetes/pki --token abcdef.0123456789abcdef --certificate-key {}",
                "ab".repeat(32)
            ),
        );
        assert!(command.contains("--token abcdef.0123456789abcdef"));
        assert_eq!(m1.sh(shared).ok(), before);
        join(m2, &command);
        assert_eq!(m2.read(&format!("{DATA}/pki/sa.key")), m1.read("/etc/kubernetes/pki/sa.key"));
        m1.sh("kubectl --kubeconfig /etc/kubernetes/admin.conf --server https://10.77.0.2:6443 get namespaces").ok();
        assert_eq!(cross_check(m1, &m2.sh("barque kubeconfig").ok(), &[m1, m2]), (4, 4));
        command
    });

    step("kubeadm and barque see each other's tokens, and print the same pin", || {
        let theirs = m1.sh("kubeadm token create --print-join-command").ok();
        let [.., "--token", token, "--discovery-token-ca-cert-hash", pin] = theirs.split(' ').collect::<Vec<_>>()[..]
        else {
            panic!("{theirs}")
        };
        assert!(command.contains(pin));
        let (ours, listed) = (m2.sh("barque token list").ok(), m1.sh("kubeadm token list").ok());
        assert!([&ours, &listed].iter().all(|list| list.contains(token) && list.contains("abcdef.0123456789abcdef")));
        let header = |list: &str| list.lines().next().unwrap().split_whitespace().collect::<String>();
        assert_eq!(header(&ours), header(&listed));
    });
}
