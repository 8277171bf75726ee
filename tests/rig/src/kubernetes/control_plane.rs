//! The processes of a cluster's control plane, and their credentials.

use std::path::{Path, PathBuf};

use anyhow::Result;
use pacer_build::tools::OPENSSL;
use serde_json::json;

use super::{Cluster, program};
use crate::curl::{self, CurlExt};
use crate::netns::Namespace;
use crate::process::{CommandExt, Process};
use crate::scratch::Scratch;

/// The administrator's. Only the cluster's own network namespaces can present it.
pub(super) const TOKEN: &str = "administrator";
const ETCD: &str = "http://127.0.0.1:2379";

/// Those that need no kubelet. The node lifecycle controller would find every node dead, and evict its pods.
const CONTROLLERS: [&str; 13] = [
    "clusterrole-aggregation-controller",
    "daemonset-controller",
    "deployment-controller",
    "disruption-controller",
    "garbage-collector-controller",
    "namespace-controller",
    "persistentvolume-binder-controller",
    "persistentvolume-protection-controller",
    "persistentvolumeclaim-protection-controller",
    "replicaset-controller",
    "root-ca-certificate-publisher-controller",
    "serviceaccount-controller",
    "statefulset-controller",
];

pub(super) struct ControlPlane {
    pub(super) certificate: PathBuf,
    pub(super) kubeconfig: PathBuf,
    processes: Vec<Process>,
}

impl ControlPlane {
    pub(super) fn start(scratch: &Scratch, host: &Namespace) -> Result<Self> {
        let address = Cluster::API_SERVER;
        // One key serves TLS and signs the tokens of service accounts.
        let (certificate, key) = (scratch.path("cluster.crt"), scratch.path("cluster.key"));
        (OPENSSL.command().args(["req", "-x509", "-nodes", "-days", "2", "-subj", "/CN=kubernetes"]))
            .args(["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"])
            .args(["-addext", &format!("subjectAltName=IP:{}", address.ip())])
            // rustls takes no authority's certificate for a server's.
            .args(["-addext", "basicConstraints=critical,CA:FALSE"])
            .args(["-keyout".as_ref(), key.as_path(), "-out".as_ref(), &certificate])
            .read()?;
        let kubeconfig = write_kubeconfig(scratch, &certificate, TOKEN)?;
        let tokens = scratch.write("tokens.csv", format!("{TOKEN},administrator,1,system:masters\n"))?;
        let file = |flag: &str, path: &Path| format!("--{flag}={}", path.display());

        let mut plane = Self { certificate, kubeconfig, processes: Vec::new() };
        let start = |name, arguments: &[&str]| {
            Process::spawn(scratch, name, host.enter(program(name).args(arguments)).env_clear())
        };
        plane
            .processes
            .push(start("etcd", &[&file("data-dir", &scratch.path("etcd")), "--unsafe-no-fsync"])?);
        let mut api_server = start(
            "kube-apiserver",
            &[
                &format!("--etcd-servers={ETCD}"),
                &format!("--advertise-address={}", address.ip()),
                &format!("--secure-port={}", address.port()),
                &file("tls-cert-file", &plane.certificate),
                &file("tls-private-key-file", &key),
                &file("token-auth-file", &tokens),
                &file("service-account-key-file", &plane.certificate),
                &file("service-account-signing-key-file", &key),
                "--service-account-issuer=https://kubernetes.default.svc",
                "--service-cluster-ip-range=198.19.0.0/24",
                "--authorization-mode=Node,RBAC",
                // The taint that this gives a new node is for the node lifecycle controller to remove.
                "--disable-admission-plugins=TaintNodesByCondition",
                "--enable-priority-and-fairness=false",
            ],
        )?;
        api_server.wait_for("the API server", |_| {
            let mut curl = host.enter(&curl::command());
            Ok(curl.trust(&plane.certificate).arg(format!("https://{address}/readyz")).read().ok())
        })?;
        plane.processes.push(api_server);

        let client = [&file("kubeconfig", &plane.kubeconfig), "--leader-elect=false", "--secure-port=0"];
        let manager = [
            &format!("--controllers={}", CONTROLLERS.join(",")),
            &file("root-ca-file", &plane.certificate),
            "--kube-api-qps=500",
            // The binder looks at a claim that came before its volume only this often.
            "--pvclaimbinder-sync-period=1s",
        ];
        plane.processes.push(start("kube-controller-manager", &[&client[..], &manager].concat())?);
        plane.processes.push(start("kube-scheduler", &client)?);
        Ok(plane)
    }
}

impl Drop for ControlPlane {
    /// They have nothing to save, and the API server would wait for its watchers.
    fn drop(&mut self) {
        for process in self.processes.iter_mut().rev() {
            let _ = process.kill();
        }
    }
}

pub(super) fn write_kubeconfig(scratch: &Scratch, certificate: &Path, token: &str) -> Result<PathBuf> {
    let server = format!("https://{}", Cluster::API_SERVER);
    // JSON is YAML too.
    let config = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{ "name": "test", "cluster": { "server": server, "certificate-authority": certificate } }],
        "users": [{ "name": "test", "user": { "token": token } }],
        "contexts": [{ "name": "test", "context": { "cluster": "test", "user": "test" } }],
        "current-context": "test",
    });
    scratch.write("kubeconfig", config.to_string())
}
