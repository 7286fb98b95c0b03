// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause

//! Choosing the port, and on RoCE the address, that a device uses to reach itself.

use std::{fs, net::Ipv6Addr};

use anyhow::{anyhow, bail, Result};

use crate::sys::{self, AhAttr, Gid, PortAttr};
use crate::Device;

/// An active port and its own address.
#[derive(Clone, Copy, Debug)]
pub struct Port {
    pub number: u8,
    pub(crate) mtu: u32,
    lid: u16,
    gid: Option<(u8, Gid)>,
}

impl Port {
    /// The GID index in use. InfiniBand needs none.
    pub fn gid_index(&self) -> Option<u8> {
        self.gid.map(|(index, _)| index)
    }

    pub(crate) fn own_address(&self) -> AhAttr {
        let (sgid_index, dgid) = self.gid.unwrap_or_default();
        AhAttr {
            dgid,
            sgid_index,
            hop_limit: 64,
            is_global: self.gid.is_some().into(),
            dlid: self.lid,
            port_num: self.number,
            ..Default::default()
        }
    }
}

/// `IBV_QPF_GRH_REQUIRED`: InfiniBand virtual functions are addressed by GID.
const GRH_REQUIRED: u8 = 1;

impl Device {
    /// The given port, or else the first active one, with the given GID, or else the best one.
    pub fn port(&self, number: Option<u8>, gid_index: Option<u8>) -> Result<Port> {
        let name = self.name();
        let found = number
            .map_or(1..=u8::MAX, |number| number..=number)
            .map_while(|number| Some((number, self.query_port(number)?)))
            .find(|(_, attr)| attr.state == sys::PORT_ACTIVE);
        let Some((number, attr)) = found else {
            let which = number.map(|n| format!(" {n}")).unwrap_or_default();
            bail!("{name} has no active port{which}; check the cable and the subnet manager");
        };

        let index = match gid_index {
            None if attr.link_layer == sys::LINK_LAYER_ETHERNET => {
                Some(self.best_gid(number, attr.gid_tbl_len)?)
            }
            None if attr.flags & GRH_REQUIRED != 0 => Some(0),
            chosen => chosen,
        };
        let gid = index.map(|index| {
            let gid = self.query_gid(number, index).ok_or_else(|| {
                anyhow!("{name} port {number} has no GID {index}; `ibv_devinfo -v` lists them")
            })?;
            anyhow::Ok((index, gid))
        });
        Ok(Port {
            number,
            mtu: attr.active_mtu,
            lid: attr.lid,
            gid: gid.transpose()?,
        })
    }

    fn best_gid(&self, port: u8, table_len: u32) -> Result<u8> {
        let name = self.name();
        let types = format!("/sys/class/infiniband/{name}/ports/{port}/gid_attrs/types");
        let is_v2 =
            |index| fs::read_to_string(format!("{types}/{index}")).is_ok_and(|t| t.contains("v2"));
        (0..=u8::MAX)
            .take(table_len as usize)
            .filter_map(|index| Some((index, self.query_gid(port, index)?)))
            .min_by_key(|&(index, gid)| rank(gid.0.into(), is_v2(index)))
            .map(|(index, _)| index)
            .ok_or_else(|| {
                anyhow!("{name} port {port} has no GID; give its network interface an IP address")
            })
    }

    fn query_port(&self, number: u8) -> Option<PortAttr> {
        let mut attr = PortAttr::default();
        // SAFETY: the context is open and `attr` has the structure's full size.
        let error = unsafe { (self.0.api.ibv_query_port)(self.0.context.raw(), number, &mut attr) };
        (error == 0).then_some(attr)
    }

    fn query_gid(&self, port: u8, index: u8) -> Option<Gid> {
        let mut gid = Gid::default();
        // SAFETY: the context is open and `gid` is writable.
        let error = unsafe {
            (self.0.api.ibv_query_gid)(self.0.context.raw(), port, index.into(), &mut gid)
        };
        (error == 0 && gid.0 != [0; 16]).then_some(gid)
    }
}

/// Lower is better. The default link-local GID exists even where the interface has no such
/// address, and then it cannot be resolved.
fn rank(address: Ipv6Addr, roce_v2: bool) -> impl Ord {
    (
        !roce_v2,
        address.is_unicast_link_local(),
        address.to_ipv4_mapped().is_none(),
    )
}

#[cfg(test)]
mod tests {
    use super::rank;

    #[test]
    fn roce_v2_with_a_configured_address_is_preferred() {
        let best_first = [
            ("::ffff:192.0.2.1", true),
            ("2001:db8::1", true),
            ("fe80::1", true),
            ("::ffff:192.0.2.1", false),
            ("fe80::1", false),
        ];
        let ranks = best_first.map(|(address, v2)| rank(address.parse().unwrap(), v2));
        assert!(ranks.is_sorted_by(|a, b| a < b));
    }
}
