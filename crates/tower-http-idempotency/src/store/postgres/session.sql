-- The transaction, and a statement that restores each setting that decides which table a name
-- means and who may write to it.
txid_current_if_assigned() AS transaction_id,
format(
    'SELECT set_config(''session_authorization'', %L, true); '
    'SELECT set_config(''role'', %L, true), set_config(''search_path'', %L, true)',
    session_user, current_setting('role'), current_setting('search_path')
) AS settings
