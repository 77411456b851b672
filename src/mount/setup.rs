//! Makes an attempt's mounts, its layers and their servers, and its sandbox.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use super::elsewhere::{self, GitPointers};
use super::throwaway::ThrowawayLayers;
use super::warm::{self, Parked, ParkedRoot};
use super::{Marks, MountOptions, Mounted, Mounts, Restatement, safe_directory, visible};
use crate::change::{ChangeSet, RelPath};
use crate::error::{Context, Error, Result};
use crate::fuse::{Counts, Identity, Server};
use crate::git::hook_index::HookIndex;
use crate::git::{self, VisitedRepositories};
use crate::layer::{self, Contents, Layer};
use crate::process::{MountPlan, Namespace};
use crate::sandbox::{Proxy, Visibility};
use crate::store::AttemptLock;
use crate::sys::stat::Time;

impl Mounted {
    /// Mounts each root of `kept` with those changes on top. The layout must have the same roots.
    pub fn new(
        attempt_lock: &AttemptLock,
        kept: &ChangeSet,
        options: &MountOptions,
        counts: &Arc<Counts>,
    ) -> Result<Self> {
        let MountOptions { layout, store, start, .. } = *options;
        let visibility =
            options.sandbox.map(|sandbox| Visibility::new(sandbox, start, store.state_dir(), layout, options.limits));
        let visibility = visibility.transpose()?;
        let (lease, parked) = warm::take(&layout.roots, options, visibility.as_ref());
        let mount = |warm| Self::mount(attempt_lock, kept, options, counts, visibility.as_ref(), warm);
        // From the warmest to the coldest: the parked mounts, and new ones that can be parked.
        for warm in parked.map(Some).into_iter().chain(lease.is_some().then_some(None)) {
            match mount(Some(warm.unwrap_or_default())) {
                Ok(mut mounted) => {
                    mounted.lease = lease;
                    return Ok(mounted);
                }
                Err(error) => tracing::debug!("this run is cold: {error}"),
            }
        }
        mount(None)
    }

    /// With `warm` the mounts can be parked. They are the ones that it has, if any.
    fn mount(
        attempt_lock: &AttemptLock,
        kept: &ChangeSet,
        options: &MountOptions,
        counts: &Arc<Counts>,
        visibility: Option<&Visibility>,
        warm: Option<Parked>,
    ) -> Result<Self> {
        let MountOptions { layout, store, .. } = *options;
        let dir = attempt_lock.contents().dir(b"").context(|| "cannot open the attempt's folder")?;
        let contents = Contents::new(dir, attempt_lock.next_content_number()?, options.limits);
        contents.count_stored(options.stored_bytes);
        let (is_warm, Parked { mounts: detached, roots: parked, outside }) = (warm.is_some(), warm.unwrap_or_default());
        let throwaway = visibility.map(|it| ThrowawayLayers::new(attempt_lock, it, options)).transpose()?;
        // The mount's source name is unique. A nested attempt uses it to keep its state apart from that of any other.
        let Time { seconds, nanos } = Time::now();
        let source = format!("{}-{seconds:x}{nanos:08x}", attempt_lock.name());
        let view_points = throwaway.as_ref().map_or(&[][..], |throwaway| &throwaway.points);
        let plan = MountPlan { points: layout.roots.clone(), source };
        let (mounts, devices, pointers) = if let Some(dir) = options.visible_at {
            let (namespace, device) = visible::mount(&plan, dir, options)?;
            (Mounts::InPlace(namespace), vec![device], GitPointers::default())
        } else if options.elsewhere {
            let (mounts, devices, pointers) = elsewhere::mount(&plan, kept, options)?;
            (Mounts::Elsewhere(mounts), devices, pointers)
        } else {
            let (namespace, devices) = match is_warm {
                true => Namespace::create_reusable(&plan, view_points, detached)?,
                false => Namespace::create_with_views(&plan, view_points)?,
            };
            (Mounts::InPlace(namespace), devices, GitPointers::default())
        };
        let (mut devices, mut parked) = (devices.into_iter(), parked.into_iter());
        let (shows_hook_index, mut first_marks) = (!options.keep_git_env, options.marks_start.then(Vec::new));
        let identity = if mounts.is_rootless() { Identity::of_this_process() } else { Identity::All };
        let visited = Arc::new(VisitedRepositories::new(layout));
        outside.into_iter().for_each(|part| visited.track_if_outside(part));
        let mut mounted = Self {
            mounts: Some(mounts),
            restatement: Restatement { pointers, hook_index: HookIndex::find(layout, kept), shows_hook_index },
            flusher: None,
            socket_thread: None,
            step_socket: None,
            overrides_owner: !options.elsewhere && safe_directory::needs_owner_override(layout, &visited),
            visited,
            throwaway,
            proxy: None,
            servers: Vec::new(),
            layers: Vec::new(),
            contents,
            savepoints: Vec::new(),
            start: None,
            lease: None,
            is_unsynced: AtomicBool::new(false),
        };
        for ((number, changes), device) in kept.roots.iter().enumerate().zip(&mut devices) {
            let state = RelPath::within(changes.root.path(), store.state_dir());
            if state.as_ref().is_some_and(|state| state.is_empty()) {
                return Err(Error::failed("the state directory is the tree itself")
                    .with_hint("set OVERLAY_RUN_STATE_DIR to another directory"));
            }
            let hide = options.sandbox.iter().flat_map(|sandbox| &sandbox.hide);
            if let Some(root) = hide.clone().find(|path| changes.root.path() == *path) {
                return Err(Error::usage(format!("{} cannot be hidden, since the attempt covers it", root.display()))
                    .with_hint("hide the paths within it instead"));
            }
            let secret = hide.filter_map(|path| RelPath::within(changes.root.path(), path)).collect();
            let options = layer::Options {
                hidden: visibility
                    .iter()
                    .flat_map(|visibility| visibility.hidden_in(changes.root.path()))
                    .chain(state)
                    .collect(),
                can_shadow_hidden: false,
                secret,
                only_group: identity.only_group(),
                keeps_base: Some(git::is_index),
                is_immutable: Some(git::is_named_after_contents),
                is_carried_over: is_warm,
            };
            let layer = Layer::new(changes.root.clone(), mounted.contents.clone(), options)?;
            let layer = Arc::new(safe_directory::observe(layer, &mounted.visited, &identity));
            let (device, parked) = match parked.next() {
                Some(ParkedRoot { device, mut server, layer: saved, nodes }) => {
                    layer.inherit(saved, nodes, server.opens.take()).context(|| "cannot take over the warm mount")?;
                    (device, Some(server))
                }
                None => (device, None),
            };
            first_marks.iter_mut().for_each(|marks| marks.push(layer.mark()));
            mounted.restatement.resume(number, changes, &layer)?;
            mounted.servers.push(match is_warm {
                true => Server::start_warm(layer.clone(), device, identity.clone(), counts.clone(), parked)?,
                false => Server::start(layer.clone(), device, identity.clone(), counts.clone())?,
            });
            mounted.layers.push(layer);
        }
        mounted.start = first_marks.map(Marks::new);
        match (&mut mounted.mounts, options.sandbox.zip(visibility), &mut mounted.throwaway) {
            (Some(Mounts::InPlace(namespace)), Some((sandbox, visibility)), Some(throwaway)) => {
                throwaway.serve(devices, (sandbox, visibility), identity)?;
                let listeners = namespace.build_sandbox(&visibility.confinement)?;
                if let Some(rules) = sandbox.proxy_rules()? {
                    let proxy = Proxy::start(listeners, rules, options.traffic.clone())?;
                    let variables = proxy.variables(&sandbox.variables());
                    mounted.proxy = Some((proxy, variables));
                }
            }
            (Some(Mounts::Elsewhere(mounts)), ..) => mounted.restatement.pointers.show(mounts, &mounted.layers)?,
            _ => {}
        }
        Ok(mounted)
    }
}
