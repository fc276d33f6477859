"""The server's last step: it takes the masks off the sum."""

from collections.abc import Collection, Mapping

from strategies.protocol.sums import Offer
from strategies.secure import shamir
from strategies.secure.session import Session, agreement_key
from task.common import Tensor
from task.common.keystream import Keystream


def unmasked(
    session: Session,
    masked_sum: Tensor,
    sharers: Mapping[str, Offer],
    survivors: Collection[str],
    revealed: Mapping[str, Mapping[str, bytes]],
) -> Tensor:
    """`revealed` has the shares by their holder. Raises `ValueError` if one of them is wrong."""
    # More shares than the threshold do no harm, and a sum that an earlier release saved needs 3.
    total, holders = masked_sum.copy(), list(revealed)[: max(session.threshold, 3)]
    for client, offer in sharers.items():
        secret = shamir.combine({session.place(h): revealed[h][client] for h in holders})
        if client in survivors:
            Keystream(secret).add_to(total, -1)
            continue
        if agreement_key(secret) != offer.mask_key:
            raise ValueError("the shares do not fit together")
        for survivor in survivors:  # Its own masks would have cancelled theirs.
            session.add_pair_mask(total, secret, client, sharers[survivor])
    return total
